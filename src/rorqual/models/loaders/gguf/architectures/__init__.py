"""For each architecture, the tables that turn its files into a family's checkpoint."""

from rorqual.models.loaders.gguf.architectures import deepseek, gemma, hybrids, llama, qwen

# By general.architecture.
ARCHITECTURES = {
    "llama": llama.LLAMA,
    "smollm3": llama.SMOLLM3,
    "mistral3": llama.MISTRAL3,
    "gpt-oss": llama.GPT_OSS,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3moe": qwen.QWEN3_MOE,
    "qwen3next": qwen.QWEN3_NEXT,
    "qwen35": qwen.QWEN35,
    "qwen35moe": qwen.QWEN35_MOE,
    "qwen4exp": qwen.QWEN4_EXP,
    "gemma3": gemma.GEMMA3,
    "gemma4": gemma.GEMMA4,
    "deepseek2": deepseek.DEEPSEEK,
    "glm4moe": deepseek.GLM4_MOE,
    "granite": hybrids.GRANITE,
    "granitemoe": hybrids.GRANITE_MOE,
    "granitehybrid": hybrids.GRANITE_HYBRID,
    "nemotron_h": hybrids.NEMOTRON_H,
    "nemotron_h_moe": hybrids.NEMOTRON_H,
    "lfm2": hybrids.LFM2,
    "lfm2moe": hybrids.LFM2_MOE,
    "lfm3": hybrids.LFM3,
}
