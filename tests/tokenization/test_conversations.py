"""Conversations, compared with `apply_chat_template` and an unbatched forward pass."""

import json
from pathlib import Path

import pandas as pd
import pytest
import transformers

import probing
from probing import ProbingError
from probing.extraction.module import ExtractionModule
from tests.helpers import tiny_models
from tests.helpers.conversations import CHAT_TEMPLATE, make_conversation
from tests.helpers.datasets import load_dataset

SYSTEM_MESSAGE = {"role": "system", "content": "Be brief, and kind."}


@pytest.fixture
def tokenizer():
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@pytest.fixture
def trace_extraction(monkeypatch):
    """Return a function that extracts one conversation, and returns its token ids and the decoded selected tokens."""

    def extract_and_record(tokenizer, messages, **options):
        requests, original_init = [], ExtractionModule.__init__

        def record_request(self, loader, request, *args, **kwargs):
            requests.append(request)
            original_init(self, loader, request, *args, **kwargs)

        monkeypatch.setattr(ExtractionModule, "__init__", record_request)
        model = tiny_models.build_model(vocab_size=len(tokenizer), max_position_embeddings=512)
        probing.extract(model, [messages], tokenizer=tokenizer, **options)
        (item,) = requests[0].items
        return list(item.ids), tokenizer.decode([item.ids[index] for index in item.token_indices])

    return extract_and_record


def get_reference_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=messages[-1]["role"] != "assistant").input_ids


@pytest.mark.parametrize("message_count", [1, 2, 5])
def test_conversation_ids_match_pretrained_chat_template(download_model, trace_extraction, message_count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(download_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    messages = make_conversation("Is Zürich cold? 🙂", " Yes.\n", "user", "北京", "And\n\nLima?")[:message_count]
    assert trace_extraction(tokenizer, messages)[0] == get_reference_ids(tokenizer, messages)
    expected_with_system = get_reference_ids(tokenizer, [SYSTEM_MESSAGE, *messages])
    assert trace_extraction(tokenizer, messages, system_prompt=SYSTEM_MESSAGE["content"])[0] == expected_with_system
    assert trace_extraction(tokenizer, [SYSTEM_MESSAGE, *messages])[0] == expected_with_system
    if message_count == 1:
        assert (
            trace_extraction(tokenizer, messages[0]["content"], system_prompt=SYSTEM_MESSAGE["content"])[0]
            == expected_with_system
        )


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_role_position_selects_last_message_of_role(tokenizer, role):
    """The last message's words also occur in other messages and in the role headers."""
    model = tiny_models.build_model()
    messages = make_conversation("user", "assistant", "  user is é ", "assistant is 🙂\n")
    chat = tokenizer.apply_chat_template(messages, tokenize=False)
    content = messages[2 + (role != "user")]["content"].strip()
    encoded, start = tokenizer(chat, add_special_tokens=False, return_offsets_mapping=True), chat.index(content)
    token_indices = [
        index
        for index, (token_start, token_end) in enumerate(encoded.offset_mapping)
        if token_start < start + len(content) and token_end > start
    ]
    for pooling, indices in (("first", token_indices[:1]), ("last", token_indices[-1:]), ("mean", token_indices)):
        activations = probing.extract(
            model, [messages, make_conversation("Oslo", "Peru")], tokenizer=tokenizer, position=f"{role}_{pooling}"
        )
        expected = tiny_models.compute_reference_activations(
            model, [encoded.input_ids], pool=lambda hidden, indices=indices: hidden[indices].mean(0)
        )
        assert tiny_models.compute_relative_error(activations[:, :1], expected) < 1e-4


def test_truncation_drops_oldest_messages_and_keeps_special_tokens(tokenizer, trace_extraction):
    messages = make_conversation(*tiny_models.GEOGRAPHY.text[:8])
    for first_index in (0, 2, 6):
        expected = get_reference_ids(tokenizer, [SYSTEM_MESSAGE, *messages[first_index:]])
        for extra_tokens in (0, 5):
            assert (
                trace_extraction(tokenizer, [SYSTEM_MESSAGE, *messages], max_tokens=len(expected) + extra_tokens)[0]
                == expected
            )
    ids, _ = trace_extraction(tokenizer, [SYSTEM_MESSAGE, *messages], max_tokens=len(expected) - 5)
    assert len(ids) == len(expected) - 5
    assert [token_id for token_id in ids if token_id < 3] == [token_id for token_id in expected if token_id < 3]


def test_special_token_string_in_message_is_tokenized_as_text(tokenizer, trace_extraction):
    ids, selected_text = trace_extraction(tokenizer, make_conversation("Hi", "a </s> b"), position="assistant_mean")
    assert selected_text == "a </s> b" and ids.count(tokenizer.eos_token_id) == 2


def test_tool_calls_are_passed_to_chat_template(tokenizer, trace_extraction):
    messages = [*make_conversation("Hi"), {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}]
    assert trace_extraction(tokenizer, messages)[0] == get_reference_ids(tokenizer, messages)


@pytest.mark.parametrize(
    ("messages", "options", "pattern"),
    [
        (make_conversation("Hi"), {"position": "assistant_last"}, "row 1: position=assistant_last.*has none"),
        (
            make_conversation("a", "is " * 99),
            {"position": "assistant_last", "max_tokens": 50},
            "row 1: .*position=assistant_last.*max_tokens",
        ),
        (
            make_conversation("a", "is " * 99, "b"),
            {"position": "assistant_last", "max_tokens": 50},
            "row 1: position=assistant_last.*max_tokens",
        ),
        ([SYSTEM_MESSAGE, *make_conversation("Hi")], {"system_prompt": "No"}, "row 1: .*system_prompt"),
        ([{"role": "assistent", "content": "Hi"}], {}, "row 1: .*'assistent'"),
        ([{"role": "user"}], {}, "row 1: .* no content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], {}, "row 1: .* other than text"),
        ([SYSTEM_MESSAGE], {}, "row 1: .*only system"),
        (make_conversation(" "), {}, "row 1: .*empty"),
        ("Hi", {}, "row 1: .*list of messages"),
        (make_conversation("Hi"), {"template": "Q: {text}"}, "dataset.template"),
    ],
)
def test_invalid_conversation_raises(tokenizer, messages, options, pattern):
    with pytest.raises(ProbingError, match=pattern):
        probing.extract(
            tiny_models.build_model(), [make_conversation("a", "b"), messages], tokenizer=tokenizer, **options
        )


def test_conversation_without_chat_template_raises(llama):
    with pytest.raises(ProbingError, match="no chat template"):
        probing.extract(llama, [make_conversation("Hi")])


def test_file_formats_give_equal_conversations():
    rows = [
        {"messages": [SYSTEM_MESSAGE, *make_conversation("So?", text)], "label": index % 2}
        for index, text in enumerate(tiny_models.TEXTS)
    ]
    sharegpt_roles = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt_messages = [
        [{"from": sharegpt_roles[message["role"]], "value": message["content"]} for message in row["messages"]]
        for row in rows
    ]
    multipart_messages = [
        [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in row["messages"]]
        for row in rows
    ]
    table = pd.DataFrame(rows)
    table.to_json("openai.jsonl", orient="records", lines=True)
    table.assign(messages=multipart_messages).to_parquet("parts.parquet")
    table.to_csv("pandas.csv")
    table.assign(messages=table.messages.map(json.dumps)).to_csv("json.csv")
    sharegpt_rows = [
        {"conversations": messages, "label": index % 2} for index, messages in enumerate(sharegpt_messages)
    ]
    Path("sharegpt.json").write_text(json.dumps(sharegpt_rows))
    expected = load_dataset("openai.jsonl")
    assert expected.texts[0] == "system: Be brief, and kind.\nuser: So?\nassistant: Nothing here is shared."
    for name in ("parts.parquet", "pandas.csv", "json.csv", "sharegpt.json"):
        assert load_dataset(name).conversations.tolist() == expected.conversations.tolist()
        assert load_dataset(name).content_hash == expected.content_hash


def test_conversation_run_predicts_consistently_from_cli_and_api(run_command, tokenizer):
    tiny_models.save_model("model")
    tokenizer.save_pretrained("model")
    table = tiny_models.GEOGRAPHY[:60].assign(
        messages=lambda rows: [make_conversation("So?", text) for text in rows.text]
    )
    table[["messages", "label", "city"]].to_json("chats.jsonl", orient="records", lines=True)
    options = "dataset.group=city", "position=assistant_mean", "model.system_prompt=Be brief, and kind."
    run_command("train", "model.name=model", "dataset.path=chats.jsonl", *options, "hydra.run.dir=run")
    run_command("apply", "run", "chats.jsonl", "-o", "scores.csv")
    result = probing.load("run")
    activations = probing.extract(
        "model", [[SYSTEM_MESSAGE, *messages] for messages in table.messages], position="assistant_mean"
    )
    for scores in (pd.read_csv("scores.csv"), result.predict(table.messages), result.predict(activations)):
        predictions = result.predictions
        assert scores.probability[predictions.row].tolist() == pytest.approx(predictions.probability.tolist(), abs=1e-4)
    assert pd.read_csv("scores.csv").messages[0].startswith("user: So?\nassistant: The city")
