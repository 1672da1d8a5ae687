"""The stage of `train` from a dataset to its bags of features."""

from typing import NamedTuple

from heedmap.commands.stages.dataset_loading import Dataset, configure_volume_fusion
from heedmap.commands.stages.inputs import choose_store
from heedmap.data.specs import InputSpec
from heedmap.dataset.manifest import Manifest
from heedmap.features.bag_store import BagStore
from heedmap.options import EncoderOptions, PreprocessingOptions, TrainingOptions


class ExtractedFeatures(NamedTuple):
    """The cases that have a bag in `store`, and the specification that produced those bags."""

    manifest: Manifest
    store: BagStore
    input_spec: InputSpec


def extract_features(
    dataset: Dataset,
    encoder_options: EncoderOptions,
    preprocessing_options: PreprocessingOptions,
    training_options: TrainingOptions,
    device: str | None,
) -> ExtractedFeatures:
    cases = dataset.manifest.cases
    store, encoder_spec, preprocessing = choose_store(
        cases,
        encoder_options,
        preprocessing_options,
        device,
        is_thorough=training_options.thorough,
        is_frozen=not training_options.finetune,
    )
    manifest = dataset.manifest.exclude_failures(store.prepare_bags(cases))
    if encoder_spec:
        if encoder_spec.kind == "voxels" and not training_options.finetune:
            manifest = configure_volume_fusion(manifest, store)
        store.reading_spec = manifest.reading_spec
    input_spec = InputSpec(
        cases[0].kind,
        dataset.modality,
        encoder_spec,
        preprocessing,
        manifest.reading_spec,
        manifest.labeling_spec,
    )
    return ExtractedFeatures(manifest, store, input_spec)
