"""Refuses the fields of other servers that would change a reply in a way that we cannot.

Clients send most of them in every request, at values that do nothing, and those are accepted.
"""

import msgspec

from rorqual.core.errors import UnsupportedError


class _Adapter(msgspec.Struct):
    scale: float = 1.0


class UnsupportedFields(msgspec.Struct, kw_only=True):
    ignore_eos: bool | None = None  # This one is honoured, and makes `min_tokens` needless.
    # These are llama.cpp's.
    mirostat: int | None = None
    dry_multiplier: float | None = None
    dry_penalty_last_n: int | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    typical_p: float | None = None
    typ_p: float | None = None
    tfs_z: float | None = None
    top_n_sigma: float | None = None
    dynatemp_range: float | None = None
    adaptive_target: float | None = None
    min_keep: int | None = None
    n_indent: int | None = None
    t_max_predict_ms: float | None = None
    grammar_lazy: bool | None = None
    post_sampling_probs: bool | None = None
    lora: list[_Adapter] | None = None
    # These are vLLM's, SGLang's and OpenRouter's.
    min_tokens: int | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    use_beam_search: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    chat_template: str | None = None
    documents: list[object] | None = None
    stop_regex: str | list[str] | None = None
    no_stop_trim: bool | None = None
    top_a: float | None = None

    def refuse_unsupported(self) -> None:
        dry = self.dry_multiplier and self.dry_penalty_last_n != 0
        xtc = _above(self.xtc_probability, 0) and not _above(self.xtc_threshold, 0.5)
        adaptive = self.adaptive_target is not None and self.adaptive_target >= 0
        for field, is_on, feature in [
            ("mirostat", self.mirostat, "Mirostat sampling"),
            ("dry_multiplier", dry, "the DRY penalty"),
            ("xtc_probability", xtc, "XTC sampling"),
            ("typical_p", _above(1, self.typical_p), "locally typical sampling"),
            ("typ_p", _above(1, self.typ_p), "locally typical sampling"),
            ("tfs_z", _above(1, self.tfs_z), "tail-free sampling"),
            ("top_n_sigma", _above(self.top_n_sigma, 0), "top-n-sigma sampling"),
            ("dynatemp_range", _above(self.dynatemp_range, 0), "a dynamic temperature"),
            ("adaptive_target", adaptive, "adaptive-p sampling"),
            ("min_keep", _above(self.min_keep, 1), "a least number of candidates"),
            ("n_indent", _above(self.n_indent, 0), "stopping by indentation"),
            ("t_max_predict_ms", _above(self.t_max_predict_ms, 0), "stopping by the clock"),
            ("grammar_lazy", self.grammar_lazy, "grammars that wait for a trigger"),
            ("post_sampling_probs", self.post_sampling_probs, "probabilities after sampling"),
            ("lora", any(each.scale for each in self.lora or ()), "adapters for one request"),
            ("min_tokens", _above(self.min_tokens, 0) and not self.ignore_eos, "a least length"),
            ("bad_words", self.bad_words, "banned words; logit_bias bans tokens"),
            ("allowed_token_ids", self.allowed_token_ids, "a list of allowed tokens"),
            ("use_beam_search", self.use_beam_search, "beam search"),
            ("include_stop_str_in_output", self.include_stop_str_in_output, "keeping stop strings"),
            ("truncate_prompt_tokens", self.truncate_prompt_tokens, "cutting a prompt"),
            ("chat_template", self.chat_template, "a template for one request"),
            ("documents", self.documents, "this field; give it in chat_template_kwargs"),
            ("stop_regex", self.stop_regex, "stopping at a regex"),
            ("no_stop_trim", self.no_stop_trim, "keeping stop strings"),
            ("top_a", _above(self.top_a, 0), "top-a sampling"),
        ]:
            if is_on:
                raise UnsupportedError(field, feature)


def _above(high: float | None, low: float | None) -> bool:
    return high is not None and low is not None and high > low
