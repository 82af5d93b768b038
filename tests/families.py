"""Architectures of three zoos, small and with random weights, each with a source of batches."""

import timm
import torch
import torchvision
import transformers


def pictures(key, size, *, frames=()):
    return lambda count: {key: torch.randn(count, 3, *frames, size, size)}


def padded_text(count, length=12):
    mask = torch.arange(length) < torch.randint(3, length + 1, (count, 1))
    return {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask.long()}


def text_pair(count):
    return padded_text(count) | {"decoder_input_ids": torch.randint(3, 99, (count, 7))}


def sound(count):
    return {"input_values": torch.randn(count, 640)}


def spectrum(count):
    features, text = torch.randn(count, 8, 24), torch.randint(3, 99, (count, 7))
    return {"input_features": features, "decoder_input_ids": text}


def of_timm(name, size=64, **options):
    return lambda: timm.create_model(name, num_classes=10, **options), pictures("x", size)


def of_torchvision(name, batches=None, **options):
    return lambda: torchvision.models.get_model(name, **options), batches or pictures("x", 64)


def of_transformers(name, batches, **sizes):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**sizes))

    return build, batches


WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
BLOCKS = WIDTHS | {"num_hidden_layers": 2}
TEXT = BLOCKS | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"use_cache": False, "num_key_value_heads": 1}
TWO_HALVES = {"vocab_size": 99, "pad_token_id": 0, "d_model": 32, "use_cache": False} | {
    f"{half}_{size}": number
    for half in ("encoder", "decoder")
    for size, number in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
SPEECH = TEXT | {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
PATCHES = BLOCKS | {"image_size": 32, "patch_size": 8}
PIXELS = pictures("pixel_values", 32)

FAMILIES = {
    "mobilenetv3": of_timm("mobilenetv3_small_050"),
    "mobilenetv4": of_timm("mobilenetv4_conv_small_050"),
    "lcnet": of_timm("lcnet_035"),
    "ghostnet": of_timm("ghostnet_050"),
    "tf_efficientnet": of_timm("tf_efficientnet_lite0"),
    "efficientnet": of_timm("test_efficientnet"),
    "mixnet": of_timm("mixnet_s"),
    "rexnet": of_timm("rexnet_100", width_mult=0.5),
    "resnet_d": of_timm("test_resnet"),
    "resnest": of_timm("resnest14d"),
    "byobnet": of_timm("test_byobnet"),
    "dla": of_timm("dla46_c"),
    "convnext": of_timm("test_convnext"),
    "convnextv2": of_timm("convnextv2_atto", depths=(1, 1, 1, 1)),
    "nfnet": of_timm("test_nfnet"),
    "poolformer": of_timm("poolformer_s12"),
    "mixer": of_timm("mixer_s16_224", img_size=64),
    "vit": of_timm("test_vit", img_size=64),
    "swin": of_timm("swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 2), embed_dim=24),
    "mobilevit": of_timm("mobilevit_xxs"),
    "levit": of_timm("levit_128s", img_size=64, depth=(1, 1, 1)),
    "edgenext": of_timm("edgenext_xx_small", depths=(1, 2, 2, 1)),
    "efficientvit": of_timm("efficientvit_b0"),
    "resnet": of_torchvision("resnet18"),
    "mobilenetv2": of_torchvision("mobilenet_v2", width_mult=0.35),
    "shufflenet": of_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": of_torchvision("squeezenet1_1"),
    "regnet": of_torchvision("regnet_y_400mf"),
    "googlenet": of_torchvision("googlenet", aux_logits=False, init_weights=False),
    "lraspp": of_torchvision(
        "lraspp_mobilenet_v3_large", pictures("input", 64), weights_backbone=None
    ),
    "r2plus1d": of_torchvision("r2plus1d_18", pictures("x", 32, frames=[4])),
    "bert": of_transformers("BertModel", padded_text, **TEXT),
    "roberta": of_transformers("RobertaForSequenceClassification", padded_text, **TEXT),
    "albert": of_transformers("AlbertModel", padded_text, embedding_size=16, **TEXT),
    "mpnet": of_transformers("MPNetModel", padded_text, **TEXT),
    "deberta": of_transformers("DebertaV2Model", padded_text, relative_attention=True, **TEXT),
    "modernbert": of_transformers("ModernBertForTokenClassification", padded_text, **TEXT),
    "gpt2": of_transformers(
        "GPT2LMHeadModel", padded_text, vocab_size=99, n_embd=32, n_head=2, n_layer=2
    ),
    "llama": of_transformers("LlamaForCausalLM", padded_text, **DECODER),
    "qwen3": of_transformers("Qwen3ForCausalLM", padded_text, head_dim=16, **DECODER),
    "t5": of_transformers(
        "T5EncoderModel", padded_text, vocab_size=99, d_model=32, d_ff=64, d_kv=8, num_layers=2
    ),
    "bart": of_transformers("BartForConditionalGeneration", text_pair, **TWO_HALVES),
    "whisper": of_transformers(
        "WhisperModel", spectrum, num_mel_bins=8, max_source_positions=12, **TWO_HALVES
    ),
    "wav2vec2": of_transformers("Wav2Vec2ForCTC", sound, num_conv_pos_embeddings=8, **SPEECH),
    "clip": of_transformers("CLIPVisionModel", PIXELS, **PATCHES),
    "dinov2": of_transformers("Dinov2Model", PIXELS, **PATCHES),
    "yolos": of_transformers(
        "YolosForObjectDetection", PIXELS, **PATCHES | {"image_size": [32, 32]}
    ),
    "segformer": of_transformers(
        "SegformerForSemanticSegmentation",
        pictures("pixel_values", 64),
        depths=[1, 1, 1, 1],
        hidden_sizes=[8, 16, 20, 32],
        decoder_hidden_size=16,
    ),
}
