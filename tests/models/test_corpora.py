import pytest

from icl_companion.errors import InputError
from icl_companion.models.corpora import Document, load_corpus, sample_blocks


def test_the_corpora_run_from_their_first_words_to_their_last():
    bible, addresses = load_corpus("bible"), load_corpus("addresses")
    assert len(bible) == 66
    assert bible[0].text.startswith("In the beginning") and bible[-1].text.endswith("Amen.")
    assert addresses[0].year == 1790


def test_blocks_start_at_a_sentence_of_a_long_enough_document(generator):
    documents = [Document("No. Room."), Document("One fish. Two fish. " * 20)]
    blocks = sample_blocks(documents, lambda text: list(text.encode()), 30, 4, generator=generator)
    assert {bytes(block.tolist()) for block in blocks} == {b" One", b" Two"}
    with pytest.raises(InputError, match="long enough"):
        sample_blocks(documents, list, 1, 1000, generator=generator)
