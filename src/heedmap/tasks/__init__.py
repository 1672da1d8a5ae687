"""The prediction tasks, their registry and their serialization."""

from typing import Any

from heedmap.storage.schemas.model import TaskSchema, VersionedFile
from heedmap.tasks.multiclass import MultiClassTask
from heedmap.tasks.multilabel import MultiLabelTask
from heedmap.tasks.regression import RegressionTask
from heedmap.tasks.survival import SurvivalTask
from heedmap.tasks.task import Task

TASK_TYPES_BY_NAME: dict[str, type[Task]] = {
    task.name: task for task in (MultiLabelTask, MultiClassTask, RegressionTask, SurvivalTask)
}


def serialize_task(task: Task) -> dict[str, Any]:
    """Return the fields of a `VersionedFile` that describe `task`."""
    common_fields = {name: getattr(task, name) for name in TaskSchema.model_fields}
    settings = {key: getattr(task, name) for name, key in task.setting_keys.items()}
    return {
        "task": common_fields | settings,
        "findings": task.findings,
        "exclusive": task.is_exclusive,
    }


def deserialize_task(stored: VersionedFile) -> Task:
    fields = dict(stored.task)
    task_type = TASK_TYPES_BY_NAME[fields.pop("name")]
    settings = {name: fields.pop(key) for name, key in task_type.setting_keys.items()}
    return task_type(tuple(stored.findings), **fields, **settings)
