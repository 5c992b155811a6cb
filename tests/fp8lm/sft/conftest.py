import pytest

from megatron.fp8lm.tokenizer.hugging_face import load_hugging_face
from tests.fp8lm.published import save_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A token for each byte."""
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder)
    return load_hugging_face(str(folder))
