"""Scripts that nothing imports: tables, the benchmark, figures, export, converters."""
