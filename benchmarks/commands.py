"""Every fitter with every signal model, as a whole command and through the API, on all cores; and the other commands.

Networks and priors are made beforehand; a single run at the usual size includes compiling its fused code.
The floor is a process that imports torch and reads the same images.
"""

import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from common import FURTHER_PROTOCOLS, command, cost, describe_machine, header, read_map, rmse, row, timed

import verdictmri
from verdictmri import Protocol
from verdictmri.models.choice import load_model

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
} | {name: (protocol, BODY, ["dl", "nlls"]) for name, protocol in FURTHER_PROTOCOLS.items()}
# These also go through the API at the large size, and through the other commands.
IN_FULL = ("verdict-brain", "verdict-prostate")


def write_protocol(path, shells):
    protocol = shells if isinstance(shells, Protocol) else Protocol.from_shells(shells)
    settings = {name: column for name, column in protocol.columns().others.items() if np.isfinite(column).any()}
    table = np.nan_to_num(np.column_stack([protocol.stated_bvals, protocol.bvecs, *settings.values()]))
    np.savetxt(path, table, "%.6g", "\t", header="\t".join(["b", "gx", "gy", "gz", *settings]), comments="")
    return path


def through_api(scan, out, model, fitter):
    method, *flags = fitter.split()
    options = {"spatial": "--spatial" in flags, "mask": scan.mask, "voxel_size": scan.voxel_size}
    if "--model" in flags:
        options["weights"] = next(out.glob(f"networks/{flags[1]}_*"))
    if (method, model) == ("bayes", "ivim"):
        options["priors"] = next(out.glob("priors/*.json"))
    return timed(verdictmri.fit, scan.signals, scan.protocol, method, signal_model=model, **options)


def run_case(scratch, model, others):
    shells, shapes, fitters = CASES[model]
    protocol, main = write_protocol(scratch / "protocol.tsv", shells), load_model(model).main_map
    cells, last = {fitter: [] for fitter in fitters}, {}
    for size, shape in shapes.items():
        bids, out, simulated = scratch / size, scratch / f"{size}-maps", "ivim" if model == "adc" else model
        made = command("simulate", bids, "--protocol", protocol, "--signal-model", simulated, "--shape", *shape)
        gigabytes = sum(np.prod(nibabel.load(path).shape) for path in bids.glob("sub-01/dwi/*.nii.gz")) * 4 / 1e9
        repeats = 2 if size == "small" or (size == "usual" and model in IN_FULL) else 1
        scan = verdictmri.load(bids, motion_correction=False) if size != "large" or model in IN_FULL else None
        for fitter in fitters:
            arguments = [*f"fit-{fitter}".split(), bids, out, "--signal-model", model, "--overwrite"]
            seconds, memory = command(*arguments, repeats=repeats)
            cells[fitter].append(f"{seconds:.1f}")
            last[fitter] = [*last.get(fitter, []), f"{memory:.2f}"]
            if scan:
                api_seconds, maps = through_api(scan, out, model, fitter)
                cells[fitter][-1] += f" / {api_seconds:.2f}"
            if size == "usual":
                truth = read_map(bids / "derivatives", main) if model != "adc" else None
                last[fitter, "error"] = "" if truth is None else f"{rmse(maps[main][truth > 0], truth[truth > 0]):.3f}"
        if model in IN_FULL:
            images = list(bids.glob("sub-01/dwi/*.nii.gz"))
            floor = cost("-c", FLOOR, *images, repeats=repeats)
            times = [floor, made, command("inspect", bids), command("group", bids, out)]
            page = out / f"sub-01_model-{model.replace('-', '')}_desc-resnet.html"
            others.append([f"{model}, {size}", f"{gigabytes:.2f}", *(f"{seconds:.1f}" for seconds, _ in times)])
            others[-1].append(f"{page.stat().st_size / 1e6:.1f}")
    for fitter, own in cells.items():
        row(model, f"`fit-{fitter}`", *own, ", ".join(last[fitter][1:]), f"{gigabytes:.2f}", last[fitter, "error"])


if __name__ == "__main__":
    describe_machine()
    header("Model", "Command", "Small", "Usual", "Large", "Memory, GB", "Large images, GB", "RMSE of the main map")
    others = []
    for model in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            run_case(Path(scratch), model, others)
    header("Input", "Images, GB", "Floor", "`simulate`", "`inspect`", "`group`", "Report, MB")
    for cells in others:
        row(*cells)
    print("import torch: {:.1f} s and {:.2f} GB".format(*cost("-c", "import torch", repeats=5)))
    print(f"--help: {command('--help', repeats=5)[0]:.2f} s")
