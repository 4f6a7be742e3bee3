"""Write fthost experiments in Python. Build with `make` or `fthost-build`, and start with `fthost run`.

For example:

    from fthost import load_config, run_exp

    config = load_config("train.yaml")
    for rank in (4, 8, 16):
        report = run_exp(args=config | {"lora_rank": rank, "output_dir": f"saves/rank-{rank}"})
        print(rank, report.train_loss)
"""

try:
    import wit_world  # noqa: F401
except ModuleNotFoundError:
    raise ImportError(
        "fthost works only inside an experiment: build it with `make` or `fthost-build`, then use `fthost run`"
    ) from None

from . import losses
from .config import Config, load_config
from .distillation import SoftExample, TokenScores
from .errors import CancelledError, DeniedError, Error, FailedError, InvalidError, OverBudgetError
from .examples import Completion, Example, Row
from .objectives import LossReport, Rollout
from .runs import LogEntry, Plan, Report, Run, Usage, budget, plan, run_exp, wait_any
from .trainer import Policy, Trainer, TrainerInfo

__all__ = [
    "CancelledError",
    "Completion",
    "Config",
    "DeniedError",
    "Error",
    "Example",
    "FailedError",
    "InvalidError",
    "LogEntry",
    "LossReport",
    "OverBudgetError",
    "Plan",
    "Policy",
    "Report",
    "Rollout",
    "Row",
    "Run",
    "SoftExample",
    "TokenScores",
    "Trainer",
    "TrainerInfo",
    "Usage",
    "budget",
    "load_config",
    "losses",
    "plan",
    "run_exp",
    "wait_any",
]
