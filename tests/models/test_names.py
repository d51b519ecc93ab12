"""Models' names as people type them, and the choice among GGUF files."""

import pytest

from rorqual.core.errors import StartupError
from rorqual.models.loaders import gguf_names, names
from rorqual.models.loaders.names import HubName
from rorqual.models.loaders.sources import locate

HUB = "https://huggingface.co/a/b"
FILES = [
    "config.json",
    "imatrix_unsloth.gguf",
    "mmproj-BF16.gguf",
    "mmproj-F16.gguf",
    "mtp-Qwen3-8B-Q8_0.gguf",
    "BF16/Qwen3-8B-BF16-00001-of-00002.gguf",
    "BF16/Qwen3-8B-BF16-00002-of-00002.gguf",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-Q4_K_M-00001-of-00002.gguf",
    "Qwen3-8B-Q4_K_M-00002-of-00002.gguf",
    "Qwen3-8B-IQ4_XS-imat.gguf",
    "Qwen3-8B-Q2_K.gguf",
    "Qwen3-8B-Q2_K_L.gguf",
    "Qwen3-8B-UD-Q2_K.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "qwen3-8b.q8_0.gguf",
    "qwen3-8b-fp16.gguf",
    "Qwen3-8B.imatrix.gguf",
]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("a/b", "a/b"),
        (" a/b:Q4_K_M ", "a/b:Q4_K_M"),
        ("a/b:q/m.gguf", "a/b:q/m.gguf"),
        ("a/b@refs/pr/3:Q8_0", "a/b@refs/pr/3:Q8_0"),
        ("a/b:Q8_0@v1", "a/b@v1:Q8_0"),
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:latest", "a/b"),
        ("huggingface.co/a/b@v1:UD-Q4_K_XL", "a/b@v1:UD-Q4_K_XL"),
        ("hf://a/b@v1/m.gguf", "a/b@v1:m.gguf"),
        (f"{HUB}/", "a/b"),
        (f"{HUB}:Q8_0", "a/b:Q8_0"),
        (f"{HUB}?library=transformers#usage", "a/b"),
        (f"{HUB}?show_file_info=q%2Fm.gguf", "a/b:q/m.gguf"),
        (f"{HUB}/tree/main", "a/b"),
        (f"{HUB}/tree/refs%2Fpr%2F3/BF16", "a/b@refs/pr/3:BF16"),
        (f"{HUB}/blob/v1/config.json", "a/b@v1"),
        (f"{HUB}/resolve/main/q/my%20m.gguf?download=true", "a/b:q/my m.gguf"),
    ],
)
def test_a_name_on_the_hub(typed, meant):
    parsed = names.parse(typed)
    assert isinstance(parsed, HubName)
    assert (str(parsed), names.parse(meant)) == (meant, parsed)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("https://example.com/a/b", "not the address of a model"),
        ("https://huggingface.co/datasets/a/b", "not the address of a model"),
        ("hf.co/a", "not the address of a model"),
        ("a/b:../m.gguf", "after the colon"),
        ("a/b@../../c", "after the @"),
    ],
)
def test_what_is_no_name(typed, message):
    with pytest.raises(StartupError, match=message):
        names.parse(typed)


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        ("q4_k_m", "Qwen3-8B-Q4_K_M.gguf"),
        ("Q2_K", "Qwen3-8B-Q2_K.gguf"),
        ("ud-q2_k", "Qwen3-8B-UD-Q2_K.gguf"),
        ("Q4_K_XL", "Qwen3-8B-UD-Q4_K_XL.gguf"),
        ("IQ4_XS", "Qwen3-8B-IQ4_XS-imat.gguf"),
        ("Q8_0", "qwen3-8b.q8_0.gguf"),
        ("F16", "qwen3-8b-fp16.gguf"),
        ("BF16", FILES[5]),
        (FILES[6], FILES[5]),
        ("Qwen3-8B-BF16-00001-of-00002.gguf", FILES[5]),
        ("Q4_K", None),
        ("config.json", None),
    ],
)
def test_a_choice_names_one_file(choice, file):
    assert gguf_names.matching(FILES, choice) == ([file] if file else [])


def test_the_default_is_near_four_bits_and_never_a_companion():
    order = [gguf_names.quantisation(file) for file in gguf_names.models(FILES)]
    assert order[1:7] == ["Q4_K_M", "UD-Q4_K_XL", "IQ4_XS", "Q8_0", "BF16", "F16"]
    assert all(order)
    assert gguf_names.models(files := ["imatrix/m-Q4_0.gguf", "m-Q2_K-imatrix.gguf"]) == files


@pytest.mark.parametrize(
    ("others", "projector"),
    [
        (["mmproj-BF16.gguf", "mmproj-model-f16.gguf", "Qwen3.5-4B-Q8_0.gguf"], 1),
        (["mmproj-F16.gguf", "gemma-4-Q8_0.gguf"], None),
        (["mmproj-gemma-4-F16.gguf"], None),
        (["mmproj-Qwen3.5-9B-F16.gguf", "qwen3.5-4b.mmproj-Q8_0.gguf", "gemma-4-Q8_0.gguf"], 1),
    ],
)
def test_a_local_file_takes_no_other_models_projector(tmp_path, others, projector):
    for file in ("Qwen3.5-4B-Q4_K_M.gguf", *others):
        (tmp_path / file).touch()
    found = locate(str(tmp_path / "Qwen3.5-4B-Q4_K_M.gguf")).find_projector()
    assert found == (projector and tmp_path / others[projector])


def test_a_local_folder_is_chosen_from_as_a_repository_is(tmp_path, caplog):
    for file in (*FILES, "other-Q8_0.gguf"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    assert locate(f"{tmp_path}:bf16").exact_name == str(tmp_path / FILES[5])
    assert not caplog.text
    assert locate(str(tmp_path)).gguf == "Qwen3-8B-Q4_K_M.gguf"
    assert "using Qwen3-8B-Q4_K_M.gguf" in caplog.text
    with pytest.raises(StartupError, match=r"more than one Q8_0; name :other-Q8_0\.gguf, :qwen3"):
        locate(f"{tmp_path}:Q8_0")
    with pytest.raises(StartupError, match=r"has no Q5_0; it has :Q4_K_M, .*:IQ4_XS"):
        locate(f"{tmp_path}:Q5_0")
    (tmp_path / "model.safetensors").touch()
    assert locate(str(tmp_path)).gguf is None
