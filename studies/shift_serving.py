"""How much of the default call's gain under shift its module keeps."""

import sublace
from studies import pages, shift
from studies.results import in_parallel, remembered
from studies.shift_tasks import TASKS, Task

IMAGES = 100


def measure(task: Task) -> dict[str, dict]:
    """The scores of the first seed's posterior and of its module, and the module's fidelity."""
    model, (train, validation) = task.network(0), task.split()
    posterior = sublace.subnetwork(model, train, "categorical", validation=validation)
    module = posterior.to_module(validation[0][:500])
    sets = [tuple(each[:IMAGES] for each in pair) for pair in shift.test_sets(task, IMAGES)]
    scale = shift.best_scale(shift.run(model, validation[0]), validation[1])
    log_probs = {
        "scaled": [(scale * shift.run(model, x)).log_softmax(1) for x, _ in sets],
        "posterior": [posterior.predict(x).probs.double().log() for x, _ in sets],
        "module": [module(x)["probs"].double().log() for x, _ in sets],
    }
    scores = {name: shift.score(each, sets) for name, each in log_probs.items()}
    return scores | {"fidelity": module.fidelity}


def recall(task: Task) -> dict[str, dict]:
    return remembered(f"serving/{task.title}", measure, task)


def report() -> None:
    rows = []
    for (task,), found in in_parallel(recall, [(task,) for task in TASKS]).items():
        shifted = (found[name]["nll"][1:] for name in ("scaled", "posterior", "module"))
        scaled, posterior, module = (sum(each) / len(each) for each in shifted)
        rows.append(
            {
                "Model": task.title,
                "Temperature scaling": f"{scaled:.3f}",
                "`predict`": f"{posterior:.3f}",
                "Module": f"{module:.3f}",
                "Gain kept": f"{(scaled - module) / (scaled - posterior):.1%}",
                "Gap in `epistemic`": f"{found['fidelity']['epistemic']:.1%}",
            }
        )
    pages.table("module", rows, "serving.md")
