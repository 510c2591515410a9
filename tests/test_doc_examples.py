"""docs/changing.md, and what it promises: an edit takes effect, and a copied file runs."""

import ast
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from utils import ROOT, load_weights, make_noise, run_cli, write_file, write_ntu_zip, write_synthetic_dataset

import conmlp
import sgn_sha
import train
from support import UsageError

PAGE = (ROOT / "docs/changing.md").read_text()
SHORT_RUN = "--steps 2 --batch-size 4 --device cpu"
STANDALONE = ["conmlp", "sgn_sha", "losses", "data"]


def get_code_blocks(section, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", PAGE.split(f"## {section}\n")[1].split("\n## ")[0])


def get_flags(section):
    return get_code_blocks(section, "sh")[0].removeprefix("python train.py").strip()


def copy_project(directory, sections):
    """With the diffs of these sections applied."""
    for name in (*STANDALONE, "train"):
        shutil.copy(ROOT / f"{name}.py", directory)
    for name in ("support", "extras", "datasets"):
        shutil.copytree(ROOT / name, directory / name)
    for diff in (diff for section in sections for diff in get_code_blocks(section, "diff")):
        header, *lines = diff.splitlines(keepends=True)
        path = directory / header.removeprefix("--- ").strip()
        old, new = ("".join(line[1:] for line in lines if line[0] != skipped) for skipped in "+-")
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))


def run_python(*arguments, cwd=None):
    process = subprocess.run([sys.executable, "-E", *arguments], cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_commands(directory, commands, epilogue=""):
    """Several of a copy's train.py commands, in one process."""
    program = f"""
import sys, train
train.PROBE = train.replace(train.PROBE, steps=20, epochs=0)
train.proposals.get_window_budget = lambda *_: 32
sys.modules['support.inference.model'].BATCH_NORM_CLIPS = 32
for line in sys.argv[1:]:
    train.run_command(train.parse_args(line.split()))
{epilogue}"""
    return run_python("-c", program, *commands, cwd=directory)


def load_result(directory):
    return json.loads(Path(directory, "result.json").read_text())


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """A copy with every addition on the page, after a short run of each command. Also what those printed."""
    directory = tmp_path_factory.mktemp("edited")
    sections = dict(
        loss="A new loss", optimizer="A new optimizer or schedule", gcn="A new model",
        transformer="A Transformer, counted by hand", augmentation="A new augmentation",
    )  # fmt: skip
    copy_project(directory, sections.values())
    data_flags = f"{write_synthetic_dataset(directory / 'd', joints=17)} --layout coco {SHORT_RUN}"
    commands = [f"{data_flags} {get_flags(section)} --out {name}" for name, section in sections.items()]
    commands += [f"{data_flags} --out base", f"{data_flags} --method gcn --loss ntxent --out gcn_ntxent"]
    commands.append(f"{data_flags} --recipe paper --out paper_base")
    epilogue = "print(train.load_model('gcn').network.adjacency[9].nonzero().tolist())"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANOSKEL_CACHE", str(directory / "cache"))
        return directory, run_commands(directory, [*commands, "--flops --recipe paper --method transformer"], epilogue)


def test_new_self_supervised_loss_pretrains_on_every_clip(edited):
    result, model = load_result(edited[0] / "loss"), torch.load(edited[0] / "loss/model.pt")
    assert (result["loss"], result["train_clips"], result["labelled_clips"]) == ("barlow", 12, 3)
    assert not model["train_fingerprints"]["label_used"].any()
    assert result["settings"]["recipe"]["view"]["rotate"][0] == 0.3  # the contrastive augmentation
    assert "top1_knn" in result


def test_self_supervised_loss_gets_every_clip_and_no_label(monkeypatch):
    calls = []
    loss = train.Loss(lambda z, labels, _: calls.append((len(z), labels)) or z.sum(), True, supervised=False)
    monkeypatch.setitem(train.LOSSES, "new", loss)
    run_cli(f"{write_synthetic_dataset('d')} --method conmlp --loss new --labels 0.1 --steps 1")
    assert calls[0] == (2 * 12, None)


def test_new_optimizer_and_schedule_run(edited):
    result = load_result(edited[0] / "optimizer")
    assert (result["settings"]["recipe"]["optimizer"], result["settings"]["recipe"]["schedule"]) == (
        "rmsprop",
        "linear",
    )
    assert result["curves"] != load_result(edited[0] / "paper_base")["curves"]


def test_new_graph_model_gets_the_edges_and_torchs_count(edited):
    directory, printed = edited
    result = load_result(directory / "gcn")
    assert printed.endswith("[[7], [9]]\n")  # COCO's left wrist is connected to its elbow
    assert result["params"] == 3 * 64 + 193 * 64 + (64 * 17 + 1) * 3
    T = result["settings"]["recipe"]["view"]["frames"]
    assert (result["macs"], result["macs_counted_by"]) == (T * 17 * 64 * (2 + 17 + 192) + 64 * 17 * 3, "torch")
    assert "not counted by hand" in printed
    assert "Muon updates every parameter with AdamW" not in printed
    assert "top1_knn" in load_result(directory / "gcn_ntxent")


def test_transformers_hand_count_is_accepted(edited):
    assert load_result(edited[0] / "transformer")["macs_counted_by"] == "hand"
    assert re.search(r"attention +16,768 +378,880", edited[1])


def test_new_augmentation_is_settable_and_changes_training(edited):
    result = load_result(edited[0] / "augmentation")
    assert result["settings"]["recipe"]["view"]["hide"] == 0.2
    assert result["curves"] != load_result(edited[0] / "base")["curves"]


def test_ablation_trains_scores_and_exports(tmp_path):
    copy_project(tmp_path, ["An ablation"])
    flags = f"{get_flags('An ablation')} {write_synthetic_dataset('d')} {SHORT_RUN} --set frames=3"
    commands = [f"{flags} --out edited", "--eval --validate --checkpoint edited/seed0 --out again --device cpu"]
    export = "from extras.export import Path, export_model; export_model(Path('edited/seed0'), Path('m.pt2'))"
    run_commands(tmp_path, commands, export)
    assert Path("m.pt2").exists()
    assert load_result("again")["confusion"] == load_result("edited/seed0")["confusion"]
    run_cli(f"{flags} --out unedited")
    assert not torch.equal(*(load_weights(f"{run}/seed0")["residual_fc1.fc.weight"] for run in ("edited", "unedited")))
    assert load_result("edited/seed0")["source_hash"] != load_result("unedited/seed0")["source_hash"]
    with pytest.raises(UsageError, match="does not reproduce"):
        train.load_model("edited/seed0")


def test_python_api_example_learns():
    namespace = {}
    exec(get_code_blocks("From Python", "python")[0], namespace)
    assert namespace["result"].metrics["top1"] > 50
    assert (namespace["result"].metrics["train_clips"], namespace["result"].metrics["total"]) == (800, 200)


def test_own_loops_learn_with_copied_files():
    for name in ("data.py", "sgn_sha.py", "conmlp.py", "losses.py", "support/training/muon.py"):
        shutil.copy(ROOT / name, ".")
    shutil.copytree(ROOT / "datasets", "datasets")
    printed = run_python(
        "-c", "import torch; torch.manual_seed(0)\n" + "".join(get_code_blocks("Your own loop", "python"))
    )
    supervised, probed = map(float, re.findall(r"top-1 ([\d.]+)%", printed))
    assert supervised > 80
    assert probed > 80


def test_stale_hand_count_is_replaced_by_torchs(monkeypatch, capsys):
    class Deeper(sgn_sha.SGNSHA):
        def __init__(self, num_classes, num_joints, coords, frames):
            super().__init__(num_classes, num_joints, coords=coords, frames=frames)
            self.residual_fc3 = sgn_sha.ResidualFC(128, 128, 128, nn.LeakyReLU)
            self.residual_fc2.register_forward_hook(lambda _, inputs, output: self.residual_fc3(output, inputs[1]))

    flags = f"{write_synthetic_dataset('d')} --steps 1 --set frames=3"
    before = run_cli(flags)
    monkeypatch.setitem(train.METHODS, "sgn_sha", train.METHODS["sgn_sha"]._replace(network=Deeper))
    after = run_cli(flags)
    assert (after["params"] - before["params"], after["macs"] - before["macs"]) == (33_280, 3 * 4 * 2 * 128 * 128)
    assert (before["macs_counted_by"], after["macs_counted_by"]) == ("hand", "torch")
    capsys.readouterr()
    run_cli("--flops --recipe paper")
    assert re.search(r"(?s)by torch's counter.*332,306 parameters.*costs\(\) give", capsys.readouterr().out)


@pytest.mark.parametrize("method,network", [("sgn", sgn_sha.SGNBase), ("conmlp", conmlp.ConMLP)])
def test_edit_to_a_networks_forward_trains_and_scores(monkeypatch, method, network):
    monkeypatch.setattr(network, "forward", lambda self, x: 0 * self.classifier(self.encode(x)) + torch.eye(3)[1])
    result = run_cli(f"{write_synthetic_dataset('d')} --method {method} --loss ce --steps 2 --set frames=3")
    assert result["confusion"] == [[0, 1, 0]] * 3
    assert result["curves"]["train"][0] == result["curves"]["train"][1]


def test_each_standalone_module_runs_alone():
    for name in STANDALONE:
        write_file(f"{name}/{name}.py", (ROOT / f"{name}.py").read_bytes())
    program = f"import runpy\nfor name in {STANDALONE}: runpy.run_path(f'{{name}}/{{name}}.py', run_name='__main__')"
    printed = run_python("-c", program)
    for expected in ("2.7081", "11,619,456", "691,048", "(3, 20, 25, 3)"):
        assert expected in printed


def test_data_py_runs_pasted_into_a_cell(capsys):
    for view, action in itertools.product((1, 2, 3), (1, 12)):
        content = json.dumps({"skeletons": make_noise(4, 20, 3).tolist()})
        write_file(f"downloads/a{action:02}_s01_e00_v0{view}.json", content)
    write_ntu_zip("downloads/ntu.zip")
    cell = {"__name__": "__main__"}
    exec((ROOT / "data.py").read_text(), cell)
    ucla = cell["load"]("ucla")
    assert (ucla.train.labels.tolist(), ucla.test.labels.tolist()) == ([0, 0, 9, 9], [0, 9])
    with pytest.raises(ValueError, match="copy nanoskel's directory datasets/"):
        cell["load"]("ntu60")
    shutil.copytree(ROOT / "datasets", "datasets")
    assert len(cell["load"]("ntu60", "xview").train) == 6
    assert "A001.skeleton: truncated" in capsys.readouterr().out


LAYERS = [
    STANDALONE,
    ["support"],
    ["config", "serialization", "layouts", "speed", "console", "seeding", "stgcn"],
    ["formats"], ["datasets"], ["inference"], ["training", "evaluation"], ["cli"], ["train"], ["extras"],
]  # fmt: skip


def test_imports_run_one_way():
    levels = {name: level for level, names in enumerate(LAYERS) for name in names}
    for path in [*ROOT.glob("[!t]*.py"), ROOT / "train.py", *ROOT.glob("support/**/*.py")]:
        text, parts = path.read_text(), path.relative_to(ROOT).with_suffix("").parts
        assert "importlib" not in text and "__import__" not in text
        level = levels["support" if parts == ("support", "__init__") else parts[parts[0] == "support"]]
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = getattr(node, "module", None) or ".".join(alias.name for alias in node.names)
                imported = [levels[name] for name in names.split(".") if name in levels]
                assert max(imported, default=-1) <= (level if level else -1), f"{path}: {ast.unparse(node)}"
