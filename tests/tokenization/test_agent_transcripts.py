"""Tool calls, content parts, reasoning and preference pairs, compared with `apply_chat_template`."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow.parquet
import pytest
import transformers
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import probing
from probing import ProbingError
from probing.api import inputs
from probing.config.presets import build_config_from_options
from probing.config.schema import DatasetConfig
from probing.data.layouts import read_columns
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import tokenize_prompts
from tests.helpers import tiny_models
from tests.helpers.conversations import make_conversation


def build_template(body):
    return (
        "{% if tools %}[tools]{{ tools | tojson }}</s>{% endif %}{% for message in messages %}[{{ message.role }}]"
        + body
        + "</s>{% endfor %}{% if add_generation_prompt %}[assistant]"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )


JSON_CALLS = "{% for call in message.tool_calls or [] %}<user>{{ call.function | tojson }}{% endfor %}"
TEMPLATES = {
    "json": build_template("{{ message.content or '' }}" + JSON_CALLS),
    "mapping": build_template(
        "{% if message.thinking %}[analysis]{{ message.thinking }}[final]{% endif %}"
        "{{ (message.content or '') | trim }}{% for call in message.tool_calls or [] %}{{ call.function.name }}"
        "{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}{% endfor %}{% endfor %}"
    ),
    "string_arguments": build_template(
        "{{ message.content or '' }}{% for call in message.tool_calls or [] %}"
        "{{ call.function.name + ':' + call.function.arguments }}{% endfor %}"
    ),
    "parts": build_template("{% for part in message.content or [] %}{{ part.text | trim }}{% endfor %}" + JSON_CALLS),
    "reasoning": build_template(
        "{% set pieces = (message.content or '').split('</think>') %}"
        "{% set reasoning = message.reasoning_content or (pieces[0].replace('<think>', '') if pieces[1:] else '') %}"
        "{% if loop.last and message.role == 'assistant' %}<think>\n{{ reasoning | trim }}\n</think>\n\n{% endif %}"
        "{{ pieces[-1].lstrip() }}" + JSON_CALLS
    ),
}


def build_tokenizer(template):
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def build_call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def build_tool(name, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "integer", "minimum": 1}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def parse_python_rows(rows):
    return inputs.parse_texts(pd.DataFrame(rows), ["text"], "text", tools_column="tools")


def read_file_rows(path, **options):
    return read_columns(DatasetConfig(path=path, **options), ["text"], ".").examples


def write_json_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenize_examples(tokenizer, examples, **options):
    """Return the extraction spec for `options`, and the tokenized prompt of each example."""
    spec = ExtractionSpec.from_config(build_config_from_options("model", options), examples, strip=False)
    origins = dict(zip(examples.conversations, examples.fields.index))
    prompts = dict(zip(origins, tokenize_prompts(tokenizer, origins, spec, 10**6, with_offsets=True)))
    return spec, [prompts[conversation] for conversation in examples.conversations]


def get_selected_text(tokenizer, messages, position):
    examples = parse_python_rows([{"messages": messages}])
    spec, prompts = tokenize_examples(tokenizer, examples, position=position)
    (item,) = Position.from_spec(spec).build_items(examples, prompts)
    return tokenizer.decode([item.ids[index] for index in item.token_indices])


def render_reference(tokenizer, messages, **options):
    add_generation_prompt = messages[-1]["role"] != "assistant"
    return tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt, **options)


TEXTS = st.text('ab é北"\n', max_size=5).map(lambda text: f"x{text}")
# One key per call, and one type per key: a Parquet struct has a single key order and a single type for each key.
ARGUMENTS = st.one_of(
    st.fixed_dictionaries({"count": st.integers(-9, 9)}),
    st.fixed_dictionaries({"ratio": st.sampled_from([0.5, 2.0, 1e-7])}),
    st.fixed_dictionaries({"query": st.sampled_from(["3", "é", "null"])}),
    st.fixed_dictionaries({"filter": st.fixed_dictionaries({"flags": st.lists(st.booleans(), min_size=1)})}),
)
EXCHANGES = st.fixed_dictionaries(
    {
        "question": st.lists(TEXTS, min_size=1, max_size=2),
        "calls": st.lists(st.tuples(st.sampled_from(["find", "delete"]), ARGUMENTS), max_size=2),
        "reasoning": st.none() | TEXTS,
        "answer": TEXTS,
    }
)
ROWS = st.tuples(st.lists(EXCHANGES, min_size=1, max_size=3), st.sampled_from([None, "count", "size"]), st.booleans())


def build_messages(exchanges, ends_with_user, has_parts, has_string_arguments, reasoning_key):
    """Write `exchanges` in one message format. `reasoning_key="part"` stores the reasoning as a content part."""

    def build_content(*texts):
        return [{"type": "text", "text": text} for text in texts] if has_parts else "".join(texts)

    messages = []
    for exchange in exchanges:
        messages.append({"role": "user", "content": build_content(*exchange["question"])})
        if exchange["calls"]:
            calls = [
                build_call(name, json.dumps(arguments, ensure_ascii=False) if has_string_arguments else arguments)
                for name, arguments in exchange["calls"]
            ]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
            messages.append({"role": "tool", "content": build_content("done")})
        answer = {"role": "assistant", "content": build_content(exchange["answer"])}
        if exchange["reasoning"] and reasoning_key == "part":
            answer["content"].insert(0, {"type": "thinking", "thinking": exchange["reasoning"]})
        elif exchange["reasoning"]:
            answer[reasoning_key] = exchange["reasoning"]
        messages.append(answer)
    return messages + [{"role": "user", "content": build_content("more")}] * ends_with_user


@pytest.mark.parametrize("style", TEMPLATES)
@pytest.mark.exhaustive
def test_random_conversations_match_apply_chat_template(style):
    tokenizer = build_tokenizer(TEMPLATES[style])
    native_format = (
        style == "parts",
        style == "string_arguments",
        "thinking" if style == "mapping" else "reasoning_content",
    )

    @settings(
        max_examples=12,
        phases=[Phase.generate],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(ROWS, min_size=2, max_size=3), st.booleans(), st.sampled_from(["part", "reasoning", "thinking"]))
    def check_rows(specifications, has_string_arguments, reasoning_key):
        source_format = reasoning_key == "part" or style == "parts", has_string_arguments, reasoning_key
        rows, expected_ids = [], []
        for exchanges, parameter, ends_with_user in specifications:
            tools = [build_tool("find", parameter)] if parameter else None
            rows.append(
                {"messages": build_messages(exchanges, ends_with_user, *source_format), "tools": tools, "label": 1}
            )
            native_messages = build_messages(exchanges, ends_with_user, *native_format)
            expected_ids.append(render_reference(tokenizer, native_messages, tools=tools).input_ids)
        pd.DataFrame(rows).to_parquet("rows.parquet")
        for examples in (
            parse_python_rows(rows),
            read_file_rows(write_json_lines("rows.jsonl", rows)),
            read_file_rows("rows.parquet"),
            # Rows with Arrow's null padding, as the `datasets` library returns them.
            parse_python_rows(pyarrow.parquet.read_table("rows.parquet").to_pylist()),
        ):
            _, prompts = tokenize_examples(tokenizer, examples)
            assert [list(tokenized.ids) for tokenized in prompts] == expected_ids
            for tokenized, (exchanges, _, _) in zip(prompts, specifications):
                spans = [span for span in tokenized.prompt.spans if span.field == "assistant"]
                answers = [tokenized.prompt.string[span.start : span.end].strip() for span in spans]
                assert answers == [exchange["answer"].strip() for exchange in exchanges]

    check_rows()


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>\nIt is red.\n</think>\n\nYes."},
        {"content": "It is red.</think>Yes."},
        {"content": "Yes.", "reasoning_content": "It is red.\n"},
        {"content": [{"type": "reasoning", "value": "It is red."}, {"type": "text", "value": "Yes."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "It is red."}]}, "Yes."]},
    ],
)
def test_reasoning_formats_select_equal_parts_when_earlier_reasoning_is_dropped(answer):
    tokenizer = build_tokenizer(TEMPLATES["reasoning"])
    messages = [*make_conversation("One?", "<think>No. It is red.</think>No.", "Two?"), {"role": "assistant", **answer}]
    expected = {
        "reasoning": "It is red.",
        "assistant": "Yes.",
        "assistant_turns": "No.Yes.",
        "user": "Two?",
        "user_turns": "One?Two?",
    }
    assert {part: get_selected_text(tokenizer, messages, f"{part}_mean") for part in expected} == expected
    with pytest.raises(ProbingError, match="row 0: position=reasoning_last requires reasoning"):
        get_selected_text(tokenizer, [*messages, *make_conversation("Three?")], "reasoning_last")


@pytest.mark.parametrize(
    "call_message",
    [
        {"role": "assistant", "content": None, "function_call": {"name": "find", "arguments": '{"id":3,"tag":null}'}},
        {"from": "function_call", "value": '{"name": "find", "arguments": {"id": 3, "tag": null}}'},
        {"role": "assistant", "tool_calls": json.dumps([build_call("find", {"id": 3, "tag": None})])},
    ],
)
def test_call_formats_give_equal_assistant_tokens(call_message):
    messages = [*make_conversation("Hi", "Hello", "Find it"), call_message, {"role": "function", "content": "done"}]
    tokenizer = build_tokenizer(TEMPLATES["json"])
    assert get_selected_text(tokenizer, messages, "assistant_mean") == 'find", "arguments": {"id": 3, "tag": null}}'
    assert "[tool]done" in get_selected_text(tokenizer, messages, "mean")


@pytest.mark.parametrize(
    "answer", [{"content": None, "refusal": "I cannot."}, {"content": [{"type": "refusal", "refusal": "I cannot."}]}]
)
def test_refusal_is_assistant_content(answer):
    messages = [*make_conversation("Hi"), {"role": "assistant", **answer}]
    assert get_selected_text(build_tokenizer(TEMPLATES["json"]), messages, "assistant_mean") == "I cannot."


def test_message_that_template_inspects_is_located():
    body = "{% if message.content.startswith('!') %}[command]{% endif %}{{ message.content }}"
    messages = make_conversation("One?", "No.", "!Two?", " Yes. ")
    tokenizer = build_tokenizer(build_template(body))
    assert get_selected_text(tokenizer, messages, "assistant_turns_mean") == "No. Yes. "
    assert get_selected_text(tokenizer, messages, "user_mean") == "!Two?"


def test_render_count_is_independent_of_message_count(monkeypatch):
    tokenizer, render_counts = build_tokenizer(TEMPLATES["reasoning"]), []
    apply_chat_template = tokenizer.apply_chat_template

    def count_render(*args, **kwargs):
        render_counts[-1] += 1
        return apply_chat_template(*args, **kwargs)

    monkeypatch.setattr(tokenizer, "apply_chat_template", count_render)
    for exchange_count in (2, 500):
        render_counts.append(0)
        messages = make_conversation(*["Why?", "<think>Hm.</think>So."] * exchange_count)
        assert get_selected_text(tokenizer, messages, "assistant_turns_mean") == "So." * exchange_count
    assert render_counts[0] == render_counts[1]


def test_transcript_has_tools_reasoning_and_calls():
    answer = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [build_call("find", {"id": 3})]}
    row = {"messages": [*make_conversation("Hi"), answer], "tools": json.dumps([build_tool("find", "id")])}
    assert (
        parse_python_rows([row]).fields.text.item()
        == 'tools: find\nuser: Hi\nreasoning: Hm.\ntool_calls: find {"id": 3}'
    )


def test_version_1_keeps_string_numbers_and_inline_reasoning():
    """Probes of format 2 were trained on these prompts and spans."""
    tokenizer = build_tokenizer(TEMPLATES["json"])
    answer = {"role": "assistant", "content": "<think>Hm.</think>So.", "tool_calls": [build_call("find", '{"id":3}')]}
    spec, _ = tokenize_examples(tokenizer, parse_python_rows([{"messages": [answer]}]), position="assistant_mean")
    spec = replace(spec, tools=None, conversation_version=1)
    table = pd.DataFrame([{"messages": [answer], "tools": [build_tool("find", "id")]}])
    examples = inputs.parse_inference_examples(spec, table, None, False)
    _, prompts = tokenize_examples(tokenizer, examples)
    (item,) = Position.from_spec(spec).build_items(examples, prompts)
    assert list(item.ids) == render_reference(tokenizer, [answer]).input_ids
    assert tokenizer.decode([item.ids[index] for index in item.token_indices]) == answer["content"]


QUESTION, CHOSEN, REJECTED = [*make_conversation("Why?", "So."), {"role": "assistant", "content": "No."}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [QUESTION], "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"messages": [QUESTION], "chosen": CHOSEN, "rejected": REJECTED},
        {"conversations": [{"from": "human", "value": "Why?"}], "chosen": "So.", "rejected": "No."},
        {"prompt": "Why?", "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"input": {"messages": [QUESTION]}, "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"prompt": "Why?", "chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]},
        {"messages": [QUESTION, CHOSEN], "chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]},
    ],
)
def test_preference_layouts_give_equal_conversations(row):
    tools = [build_tool("find", "id")]
    path = write_json_lines("pairs.jsonl", [{**row, "tools": tools}] * 2)
    expected = parse_python_rows(
        [{"messages": [QUESTION, answer], "tools": tools} for answer in (CHOSEN, REJECTED)] * 2
    )
    assert read_file_rows(path, pair=["chosen", "rejected"]).conversations.tolist() == expected.conversations.tolist()


def test_invalid_tools_and_template_kwargs_raise():
    row = {"messages": [QUESTION], "tools": "[1]", "label": 1}
    path = write_json_lines("rows.jsonl", [row] * 2)
    with pytest.raises(ProbingError, match="row 1: expected a list of tool schemas"):
        read_file_rows(path)
    with pytest.raises(ProbingError, match=r"no column 'functions'.*dataset\.tools"):
        read_file_rows(path, tools="functions")
    with pytest.raises(ProbingError, match="chat_template_kwargs has 'tokenize'"):
        tokenizer = build_tokenizer(TEMPLATES["json"])
        tokenize_examples(tokenizer, read_file_rows(path, tools=None), chat_template_kwargs={"tokenize": True})


def test_tools_and_template_kwargs_reach_training_and_inference(run_command):
    tiny_models.save_model("model")
    build_tokenizer(TEMPLATES["json"]).save_pretrained("model")
    rows = [
        {"messages": make_conversation(f"Q{index}"), "tools": [{"name": "ab"[index % 2]}], "label": index % 2}
        for index in range(40)
    ]
    write_json_lines("rows.jsonl", rows)
    options = "model.name=model", "dataset.path=rows.jsonl", "model.chat_template_kwargs={enable_thinking:false}"
    run_command("train", *options, "hydra.run.dir=run")
    run_command("apply", "run", "rows.jsonl", "-o", "scores.csv")
    result, tokenizer = probing.load("run"), transformers.AutoTokenizer.from_pretrained("model")
    prompts = [
        render_reference(tokenizer, row["messages"], tools=row["tools"], enable_thinking=False, tokenize=False)
        for row in rows
    ]
    expected = result.predict(probing.extract("model", prompts, special_tokens="keep")).probability
    assert result.predictions.probability.tolist() == pytest.approx(expected[result.predictions.row].tolist(), abs=1e-4)
    for scores in (pd.read_csv("scores.csv"), result.predict(pd.DataFrame(rows))):
        assert scores.probability.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
