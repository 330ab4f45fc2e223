import pytest

from support.runs import ROOT
from tiltyard.configs.credentials import (
    REDACTED,
    contains_credential,
    find_credentials,
    redact_credentials,
)
from tiltyard.configs.loading import apply_overrides, list_presets, load_config

RANDOM_VALUE = "q7Zx4Lm9Tb2Vw8Rk5Nc3"


@pytest.mark.parametrize(
    ("key", "value", "suffix"),
    [
        ("game.options.api_key", "made-up", ""),
        ("game.options.judge.openaiApiKey", "made-up", ""),
        ("game.options.api_keys", ["made-up"], ".0"),
        ("game.options.token", RANDOM_VALUE, ""),
        ("game.options.judge_key", RANDOM_VALUE, ""),
        ("game.options.password", "hunter2", ""),
        ("game.options.database", {"host": "db", "password": "swordfish"}, ".password"),
        ("game.options.judge", f"sk-{RANDOM_VALUE}", ""),
        ("game.options.key_env", f"hf_{RANDOM_VALUE * 2}", ""),
        ("game.options.database", "postgresql://me:made-up@db/games", ""),
        ("game.options.url", "https://abcdef0123456789abcdef@host/x", ""),
        ("game.options.judge_key", "12345678-1234-1234-1234-12345678abcd", ""),
        ("game.options.judge", "https://judge.example/v1?model=a&key=made-up", ""),
        ("game.options.dataset", "https://data.example/a.csv?X-Amz-Signature=abc", ""),
        ("game.options.headers", ["X-Api-Key: made-up-key"], ".0"),
        ("game.options.command", "judge --api-key=made-up-key", ""),
        ("game.options.command", ["judge", "--api-key", "made-up"], ".2"),
        ("games", [{"options": {"hf_token": "made-up"}}], ".0.options.hf_token"),
        ("eval.suites.hard.options.client_secret", "made-up", ""),
        ("models.far.request_args.extra_headers.Authorization", "Basic bWU6eW91", ""),
        ("models.far.request_args.extra_body.token", "made-up", ""),
        ("models.far.url", f"https://proxy.example/sk-{RANDOM_VALUE}/v1", ""),
        ("model.template_args.access_token", "made-up", ""),
        ("engine.args.additional_config.api_key", "made-up", ""),
        ("mirror", "gs://bucket/run?access_token=made-up", ""),
    ],
)
def test_a_credential_is_found_and_redacted(key, value, suffix):
    data = apply_overrides({"seed": 1}, {key: value})
    [(actual_key, credential)] = find_credentials(data).items()
    assert actual_key == key + suffix
    assert repr(redact_credentials(data)) == repr(data).replace(credential, REDACTED)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("game.options.max_tokens", 100),
        ("game.options.key_env", "OPENAI_API_KEY"),
        ("game.options.api_key_env", "JUDGE_API_KEY"),
        ("game.options.api_key", "EMPTY"),
        ("game.options.api_key", ""),
        ("game.options.api_key", "lm-studio"),
        ("game.options.judge_key", "Qwen/Qwen3-30B-A3B"),
        ("game.options.cache_key", "qwen2.5-0.5b-v2-run3"),
        ("game.options.repository", "https://alice@git.example/a.git"),
        ("game.options.secret", "banana"),
        ("game.options.secret_key", "lemon"),
        ("game.options.secrets", ["the butler did it", "1234"]),
        ("game.options.password", "swordfish"),
        ("game.options.password", "open sesame"),
        ("game.options.words", ["password", "token", "bearer", "apple"]),
        ("game.options.answer_key", "ground_truth_answer_v2"),
        ("game.options.cipher_key", "QWERTYUIOPASDFGHJKLZXCVBNM"),
        ("game.options.stop_token", "<|im_end|>"),
        ("game.options.token", "X"),
        ("game.options.system_prompt", "The password: swordfish. Authorization: required."),
        ("game.options.id", "task-solving-environment-v0-2024-hard"),
        ("game.options.source", "https://data.example/rows?split=train&max_tokens=5"),
        ("models.far.request_args", {"max_tokens": 9, "prompt_cache_key": "duel", "user": "me"}),
        ("model.revision", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
        ("players.bearer", "policy:main"),
        ("mirror", "abfs://runs@account.dfs.core.windows.net/a"),
        ("mirror", "s3://bucket/run?endpoint_override=127.0.0.1:9000&scheme=http"),
    ],
)
def test_an_ordinary_value_is_no_credential(key, value):
    assert find_credentials(apply_overrides({}, {key: value})) == {}


def test_a_key_that_the_shell_expanded_is_found_under_any_name(monkeypatch):
    data = {"models": {"far": {"key_env": "averyplainlookingvalue"}}}
    assert find_credentials(data) == {}
    monkeypatch.setenv("FAR_API_KEY", "averyplainlookingvalue")
    assert list(find_credentials(data)) == ["models.far.key_env"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('API_KEY = "made-up-key-1"', True),
        ('API_KEY: str = "made-up-key-1"', True),
        ('os.environ["JUDGE_API_KEY"] = "made-up-key-1"', True),
        (f'client = Client(token="{RANDOM_VALUE}")', True),
        ('api_key = os.environ["JUDGE_API_KEY"]', False),
        ('api_key = "JUDGE_API_KEY"', False),
        ("client = OpenAI(api_key=endpoint.api_key)", False),
        ('client = OpenAI(api_key="not-needed")', False),
        ('headers = {"Authorization": f"Bearer {key}"}', False),
        ('url = f"https://{user}:{password}@host/?key={key}"', False),
        ('PASSWORD = "swordfish"', False),
        ('PASSWORD = "open-sesame"', False),
        ('PASSWORD="Tr0ub4dor&3xyz"', True),
        ('DB_PASSWORD = "swordfish"', True),
        ('API_KEY = "qzxlmtbvwrkncqzxlmtbvw"', True),
        ('OpenAI(api_key="anything")', False),
        ('OpenAI(api_key="placeholder")', False),
        ('OpenAI(api_key="lm-studio")', False),
        ('OpenAI(api_key="sk-no-key-required")', False),
        ('# export OPENAI_API_KEY="your-key-here"', False),
        ('{"api_key": "S3_API_KEY"}', False),
    ],
)
def test_source_code_has_a_credential_only_in_a_literal(line, expected):
    assert contains_credential(line, is_source_code=True) == expected


def test_no_preset_or_example_has_a_credential():
    for source in [*list_presets(), *ROOT.glob("examples/*/*.toml")]:
        assert find_credentials(load_config(source).config.model_dump(mode="json")) == {}
    for path in ROOT.glob("examples/*/*.py"):
        assert not contains_credential(path.read_text(), is_source_code=True), path
