"""Tiny transformers detectors with random weights, in the layout of the published checkpoints."""

import torch
import transformers

from crispseg.structures.coco_classes import COCO_CLASSES

VOC_SPELLINGS = {"airplane": "aeroplane", "couch": "sofa", "tv": "tvmonitor"}
CONTIGUOUS_NAMES = dict(enumerate(VOC_SPELLINGS.get(x, x) for x in COCO_CLASSES.values()))
SPARSE_NAMES = {index: COCO_CLASSES.get(index, "N/A") for index in range(91)}
INPUT_SIZE = {"height": 64, "width": 96}
DECODER = {"d_model": 32, "decoder_ffn_dim": 32, "decoder_layers": 2, "num_queries": 12}
HYBRID_ENCODER = {
    "encoder_in_channels": [8] * 3,
    "decoder_in_channels": [32] * 3,
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 32,
    "id2label": CONTIGUOUS_NAMES,
}


def build_d_fine():
    backbone = transformers.HGNetV2Config(
        stem_channels=[3, 8, 8],
        hidden_sizes=[8] * 4,
        stage_in_channels=[8] * 4,
        stage_mid_channels=[8] * 4,
        stage_out_channels=[8] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        use_learnable_affine_block=True,
        out_indices=[2, 3, 4],
    )
    config = transformers.DFineConfig(
        backbone_config=backbone,
        depth_mult=0.34,
        decoder_n_points=[3, 6, 3],
        **HYBRID_ENCODER,
        **DECODER,
    )
    processor = transformers.RTDetrImageProcessor(size=INPUT_SIZE)
    return transformers.DFineForObjectDetection(config), processor


def build_rt_detr_v2():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrV2Config(backbone_config=backbone, **HYBRID_ENCODER, **DECODER)
    processor = transformers.RTDetrImageProcessor(size=INPUT_SIZE)
    return transformers.RTDetrV2ForObjectDetection(config), processor


def build_rf_detr():
    backbone = transformers.RfDetrDinov2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=48,  # The position embeddings are interpolated, as in rf-detr-base.
        patch_size=8,
        num_windows=2,
        out_indices=[1, 2],
    )
    config = transformers.RfDetrConfig(
        backbone_config=backbone, group_detr=2, c2f_num_blocks=1, id2label=SPARSE_NAMES, **DECODER
    )
    processor = transformers.RfDetrImageProcessor(size={"height": 64, "width": 64})
    return transformers.RfDetrForObjectDetection(config), processor


@torch.no_grad()
def write_detector(build, directory):
    """Save a detector whose outputs depend on its input, unlike a newly initialized one's."""
    torch.manual_seed(0)
    network, processor = build()
    for name, parameter in network.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=(parameter[0].numel() / 1.5) ** -0.5)
        elif name.endswith("weight"):  # The scale of a normalization layer.
            parameter.fill_(1)
    network.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
