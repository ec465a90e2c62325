"""The default attack on one network, saved in each file format."""

import os
import tempfile
import time
import warnings
from pathlib import Path

import torch
from common import first_correct, load, machine, parser, print_row

import fewpixels as fp

KS = (1, 2, 5, 10, 20)
PASSES = 300


def saved(model, example: torch.Tensor, calibration: torch.Tensor, folder: Path) -> dict[str, Path]:
    """Each takes one image at a time, as an export does by default."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Samples(CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = ({"images": image[None].numpy()} for image in calibration)

        def get_next(self):
            return next(self.batches, None)

    names = ("TorchScript", "torch.export", "ONNX", "ONNX, int8 QDQ", "ONNX, int8 operators")
    script, exported, plain, wrapped, integer = (folder / f"{number}.pt2" for number in range(len(names)))
    torch.jit.trace(model, example).save(script)
    torch.export.save(torch.export.export(model, (example,)), exported)
    plain, wrapped, integer = (path.with_suffix(".onnx") for path in (plain, wrapped, integer))
    torch.onnx.export(model, (example,), plain, input_names=["images"], verbose=False)
    quantize_static(plain, wrapped, Samples())
    quantize_static(plain, integer, Samples(), QuantFormat.QOperator, activation_type=QuantType.QUInt8)
    return dict(zip(names, (script, exported, plain, wrapped, integer), strict=True))


def main() -> None:
    options = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    model, data = load("resnet20", options.root)
    images, labels = first_correct(model, data, 200)
    calibration = torch.stack([data[index][0] for index in range(9000, 9100)])
    with tempfile.TemporaryDirectory() as folder:
        files = saved(model, images[:1], calibration, Path(folder))
        rows = {"Python": (model, "auto")}
        rows |= {name: (fp.load_model(path, trust=True), "auto") for name, path in files.items()}
        rows["TorchScript, tuning off"] = rows["TorchScript"][0], "off"
    print(machine(options.device))
    print_row("Format", "Right when clean", *(f"k={k}" for k in KS), "Seconds")
    for name, (loaded, tuning) in rows.items():
        start = time.perf_counter()
        result = fp.attack(
            loaded,
            images,
            labels,
            fp.Budget(KS[-1], unit="value"),
            passes=PASSES,
            minimize=True,
            tuning=tuning,
            device=options.device,
        )
        attacked = int(result.attacked.sum())
        rates = (f"{100 * int((result.success & (result.changed <= k)).sum()) / attacked:.1f}" for k in KS)
        print_row(name, attacked, *rates, f"{time.perf_counter() - start:.0f}")


if __name__ == "__main__":
    main()
