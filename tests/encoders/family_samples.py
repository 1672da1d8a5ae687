"""Tiny networks with random weights for each encoder family, keyed as in `ENCODER_FAMILIES`.

A sample is a function of a directory that returns the `encoder` and `arguments` of `load_backbone`.
"""

import timm
import transformers
from torch import nn

from heedmap.encoders.hub import locate_model
from tests.attribution import vit_models
from tests.encoders.pretrained import save_timm, save_transformers

USER_MODULE_KEY = "user_module:UserModuleBackbone"


def create_transformers_vit(directory):
    return locate_model(save_transformers(vit_models.build_vit("dinov2-registers"), directory)), {}


def create_timm_vit(directory):
    return locate_model(save_timm(vit_models.build_vit("timm"), directory)), {}


def create_transformers_resnet(directory):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6, 8], depths=[1] * 3)
    return locate_model(save_transformers(transformers.ResNetModel(config), directory)), {}


def create_transformers_mae(directory):
    model = transformers.ViTMAEModel(
        vit_models.create_transformers_config(transformers.ViTMAEConfig)
    )
    return locate_model(save_transformers(model, directory)), {}


def create_dinov3_convnext(directory):
    config = transformers.DINOv3ConvNextConfig(hidden_sizes=[4, 6, 8, 8], depths=[1] * 4)
    return locate_model(save_transformers(transformers.DINOv3ConvNextModel(config), directory)), {}


def create_timm_convnext(directory):
    arguments = {"depths": [1] * 4, "dims": [8, 8, 16, 16]}
    model = timm.create_model("convnext_atto", num_classes=0, **arguments)
    return locate_model(save_timm(model, directory, model_args=arguments)), {}


def create_user_module(directory):
    module = nn.Sequential(nn.Conv2d(3, 6, 8, stride=8), nn.BatchNorm2d(6), nn.Dropout())
    return module, {"size": vit_models.IMAGE_SIZE, "mean": 0.5, "std": 0.25}


SAMPLES = {
    "vit:VisionTransformer": [create_transformers_vit, create_timm_vit, create_transformers_mae],
    "convolutional:ConvolutionalBackbone": [
        create_transformers_resnet,
        create_dinov3_convnext,
        create_timm_convnext,
    ],
    USER_MODULE_KEY: [create_user_module],
}
