"""From scans and one label per case: what was found, where, and how sure.

Public names are imported lazily, so `heedmap --help` starts quickly, and attention rollout or a
pooling layer can be used without importing the rest of the package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0.dev0"

if TYPE_CHECKING:
    from heedmap import nn as nn
    from heedmap.attribution.explain_prediction import explain_prediction as explain_prediction
    from heedmap.attribution.faithfulness import faithfulness as faithfulness
    from heedmap.attribution.faithfulness import randomisation_check as randomisation_check
    from heedmap.attribution.figures import visualize_rollout as visualize_rollout
    from heedmap.attribution.methods import attribute as attribute
    from heedmap.attribution.overlay import rollout_to_heatmap as rollout_to_heatmap
    from heedmap.attribution.rollout import compute_attention_rollout as compute_attention_rollout
    from heedmap.commands.app import app as app
    from heedmap.commands.cache import cache as cache
    from heedmap.commands.calibrate import calibrate as calibrate
    from heedmap.commands.compare import compare as compare
    from heedmap.commands.demo import demo as demo
    from heedmap.commands.embed import embed as embed
    from heedmap.commands.evaluate import evaluate as evaluate
    from heedmap.commands.explain import explain as explain
    from heedmap.commands.export import export as export
    from heedmap.commands.inspect import inspect as inspect
    from heedmap.commands.model_api import Model as Model
    from heedmap.commands.model_api import load as load
    from heedmap.commands.predict import predict as predict
    from heedmap.commands.train import train as train
    from heedmap.data.arrays import Features as Features
    from heedmap.data.arrays import Volume as Volume
    from heedmap.report.results_api import Results as Results
    from heedmap.utils.errors import HeedmapError as HeedmapError

_COMMAND_NAMES = (
    "app",
    "cache",
    "calibrate",
    "compare",
    "demo",
    "embed",
    "evaluate",
    "explain",
    "export",
    "inspect",
    "predict",
    "train",
)
_MODULES_BY_NAME = {name: f"commands.{name}" for name in _COMMAND_NAMES} | {
    "Features": "data.arrays",
    "Volume": "data.arrays",
    "HeedmapError": "utils.errors",
    "Model": "commands.model_api",
    "Results": "report.results_api",
    "attribute": "attribution.methods",
    "compute_attention_rollout": "attribution.rollout",
    "explain_prediction": "attribution.explain_prediction",
    "faithfulness": "attribution.faithfulness",
    "load": "commands.model_api",
    "randomisation_check": "attribution.faithfulness",
    "rollout_to_heatmap": "attribution.overlay",
    "visualize_rollout": "attribution.figures",
}
__all__ = [*_MODULES_BY_NAME, "nn"]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("heedmap.nn")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'heedmap' has no attribute {name!r}")
    return getattr(import_module(f"heedmap.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
