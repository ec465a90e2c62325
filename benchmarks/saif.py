"""SAIF under the strict count of values, beside its raw iterate: a run for each k, recounted here."""

import common
import torch

import fewpixels as fp
from fewpixels.metrics.rates import Rate

SETS = {"CIFAR": ("resnet20", 200, (1, 5, 10)), "SAR": ("chipnet", 100, (7,))}
METHODS = {
    "`saif`": ("saif", 300),
    "`saif`, no restarts": (fp.attacks.SAIF(restart_after=None), 300),
    "`saif`, Carlini-Wagner loss": (fp.attacks.SAIF(loss="cw"), 300),
    "`sparse-rs`": ("sparse-rs", 300),
}


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    print(common.machine(arguments.device))
    common.print_row("Set", "k", "Method", "Passes", "Success", "Raw iterate", "Median really changed")
    for name, (network, count, ks) in SETS.items():
        model, data = common.load(network, arguments.root)
        images, labels = common.first_correct(model, data, count)
        for k in ks:
            for title, (method, passes) in METHODS.items():
                budget = fp.Budget(k, unit="value")
                result = fp.attack(
                    model, images, labels, budget, method, passes=passes, device=arguments.device
                )
                with torch.no_grad():
                    fooled = model(result.adversarial).argmax(1) != labels
                assert torch.equal(fooled, result.success) and result.passes.max() <= passes
                assert (result.adversarial != images).flatten(1).sum(1).max() <= k
                raw = ["", ""]
                if "saif" in title:
                    relaxed = result.diagnostics["saif.relaxed_success"]
                    changed = result.diagnostics["saif.relaxed_changed"][relaxed]
                    raw = [f"{relaxed.float().mean():.1%}", int(changed.median())]
                common.print_row(name, k, title, passes, Rate(int(fooled.sum()), len(images)), *raw)


if __name__ == "__main__":
    main()
