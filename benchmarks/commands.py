"""Every fitter with every signal model, as a whole command and through the API, on all cores; and the other commands.

Networks and priors are made beforehand. The floor is a process that imports torch and reads the same images.
"""

import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from common import command, cost, describe_machine, header, read_map, rmse, row, timed

import verdictmri
from verdictmri import Protocol
from verdictmri.io.bids.discovery import Selection
from verdictmri.models.choice import load_model
from verdictmri.workflows.preparation import Inputs, prepare_scan

FLOOR = "import sys, torch, nibabel\nfor path in sys.argv[1:]: nibabel.load(path).get_fdata(dtype='float32')"
# Used for no tuning: b, δ, Δ, TE, directions, b0s. They have 153, 20 and 20 volumes.
BRAIN = [(80, 6, 24, 48, 3, 2), (300, 8, 28, 55, 6, 2), (900, 12, 36, 66, 30, 4), (1400, 12, 75, 105, 6, 2)]
BRAIN += [(2400, 22, 40, 80, 64, 6), (3200, 16, 62, 96, 24, 4)]
PELVIS = [(100, 5, 26, 54, 3, 1), (600, 12, 34, 68, 3, 1), (1200, 21, 45, 88, 3, 1), (1800, 13, 33, 70, 3, 1)]
PELVIS += [(2800, 20, 41, 84, 3, 1)]
NECK = [(b, 15, 30, 60, 2, 2 * (b == 15)) for b in (15, 30, 50, 80, 120, 200, 400, 600, 900)]
# The small ones have about 2,000 voxels of tissue, and the large ones ten times those of the usual.
HEAD = {"small": (20, 20, 16), "usual": (112, 112, 60), "large": (240, 240, 131)}
BODY = {"small": (24, 24, 11), "usual": (176, 176, 14), "large": (380, 380, 30)}
CASES = {
    "verdict-brain": (BRAIN, HEAD, ["dl", "dl --spatial", "nlls"]),
    "verdict-brain-fw": (BRAIN, HEAD, ["dl", "nlls"]),
    "verdict-prostate": (PELVIS, BODY, ["dl", "dl --spatial", "nlls", "amico", "bayes"]),
    "verdict-prostate-dee": (PELVIS, BODY, ["dl", "nlls", "amico", "bayes"]),
    "ivim": (NECK, BODY, ["dl", "dl --model ivim-net-mod", "nlls", "bayes"]),
    "adc": (NECK, BODY, ["nlls"]),
}


def write_protocol(path, shells):
    protocol = Protocol.from_shells(shells)
    table = np.column_stack([protocol.stated_bvals, protocol.bvecs, *protocol.timings])
    np.savetxt(path, table, "%.6g", "\t", header="b\tgx\tgy\tgz\tsmall_delta_ms\tbig_delta_ms\tte_ms", comments="")
    return path


def through_api(bids, out, model, fitter):
    inputs, (method, *flags) = Inputs(Selection(bids), correct_motion=False), fitter.split()
    prepared = prepare_scan(next(inputs.sessions()).scans[0], inputs, 2)
    signals, options = prepared.assembled.signals, {"spatial": "--spatial" in flags, "mask": prepared.mask}
    options["voxel_size"] = prepared.assembled.grid.voxel_size
    if "--model" in flags:
        options["weights"] = next(out.glob(f"networks/{flags[1]}_*"))
    if (method, model) == ("bayes", "ivim"):
        options["priors"] = next(out.glob("priors/*.json"))
    data = signals.table.unflatten(signals.table.data)
    return timed(verdictmri.fit, data, signals.protocol, method, signal_model=model, **options)


def run_case(scratch, model, others):
    shells, shapes, fitters = CASES[model]
    protocol, main = write_protocol(scratch / "protocol.tsv", shells), load_model(model).main_map
    cells, last = {fitter: [] for fitter in fitters}, {}
    for size, shape in shapes.items():
        bids, out, simulated = scratch / size, scratch / f"{size}-maps", "ivim" if model == "adc" else model
        made = command("simulate", bids, "--protocol", protocol, "--signal-model", simulated, "--shape", *shape)
        for fitter in fitters:
            arguments = [*f"fit-{fitter}".split(), bids, out, "--signal-model", model, "--overwrite"]
            seconds, memory = command(*arguments, repeats=2 if size == "small" else 1)
            api_seconds, maps = through_api(bids, out, model, fitter)
            cells[fitter].append(f"{seconds:.1f} / {api_seconds:.2f}")
            last[fitter] = [*last.get(fitter, []), f"{memory:.1f}"]
            if size == "usual":
                truth = read_map(bids / "derivatives", main) if model != "adc" else None
                last[fitter, "error"] = "" if truth is None else f"{rmse(maps[main][truth > 0], truth[truth > 0]):.3f}"
        if model in ("verdict-brain", "verdict-prostate"):
            images = list(bids.glob("sub-01/dwi/*.nii.gz"))
            gigabytes = sum(np.prod(nibabel.load(path).shape) for path in images) * 4 / 1e9
            times = [cost("-c", FLOOR, *images), made, command("inspect", bids), command("group", bids, out)]
            page = out / f"sub-01_model-{model.replace('-', '')}_desc-resnet.html"
            others.append([f"{model}, {size}", f"{gigabytes:.2f}", *(f"{seconds:.1f}" for seconds, _ in times)])
            others[-1].append(f"{page.stat().st_size / 1e6:.1f}")
    for fitter, own in cells.items():
        row(model, f"`fit-{fitter}`", *own, ", ".join(last[fitter][1:]), last[fitter, "error"])


if __name__ == "__main__":
    describe_machine()
    header("Signal model", "Command", "Small", "Usual", "Large", "Memory, GB", "RMSE of `fic` or `fp`")
    others = []
    for model in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            run_case(Path(scratch), model, others)
    header("Input", "Images, GB", "Floor", "`simulate`", "`inspect`", "`group`", "Report, MB")
    for cells in others:
        row(*cells)
    with tempfile.TemporaryDirectory() as scratch:
        for name, shells in (("brain", BRAIN), ("pelvis", PELVIS)):
            protocol = write_protocol(Path(scratch, "protocol.tsv"), shells)
            print(f"train, {name}: {command('train', Path(scratch, name), '--protocol', protocol)[0]:.0f} s")
    print(f"--help: {command('--help', repeats=5)[0]:.2f} s")
