"""What is stored of a script's command line, and of the texts that a script makes."""

import base64
import random
import shlex
import string

import pytest

from dlexp.runtime.secrets import learn_from_environment, redact, redact_foreign
from dlexp.watching.script.shown import shown_command

WORD = "swordfish"
"""A secret that only its place gives away."""
SHAPED = [
    "hf_" + "aBcD" * 8,
    "sk-proj-" + "x1Yz" * 8,
    "AKIA" + "EXAMPLE0" * 2,
    "ghp_" + "m4De" * 9,
    "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.c2lnbmVk",
]


def shown(line):
    return " ".join(shown_command(shlex.split(line)))


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --lr 1e-3 --epochs=3 -b 64 -p 10 --arch resnet50 --amp --offset -1",
        "torchrun --nproc-per-node 8 --rdzv-endpoint node01:29400 -m pkg.train",
        "python train.py --tokenizer meta-llama/Llama-3.1-8B-Instruct --max-tokens 512",
        "python train.py --pad-token-id 0 --use-auth-token true --model vit_base_patch16_224",
        "python train.py --data s3://bucket/imagenet/train-{000..127}.tar /data/ILSVRC2012",
        "env CUDA_VISIBLE_DEVICES=0,1 python train.py +model.size=[224,224] data=coco",
        "python train.py --model AutoModelForSequenceClassification",
    ],
)
def test_ordinary_settings_are_kept(line):
    assert shown(line) == line


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"--{flag} {WORD}" for flag in ("key", "wandb-key", "db_pass", "pw", "hfToken", "sas")),
        f"--account-key {WORD}==",
        f"--password=a={WORD}",
        f"--password -{WORD}",
        *(f"-p {WORD}", f"-p{WORD}", f"-pX1{WORD}"),
        *(f"--x {WORD}", f"--x={WORD}", f"x={WORD}", WORD),  # nothing says what these are
        f"-u me:{WORD}",
        f"logger.wandb.api_key={WORD}",
        f"--env AZURE_STORAGE_KEY={WORD}",
        f"--opts storage.secret {WORD}",
        f"--db postgresql://me:{WORD}@db/runs",
        f"--data 'https://host/a.tar?sv=1&anything={WORD}'",
        f"""--options '{{"anything": "{WORD}"}}'""",
        f"--header 'X-Anything: {WORD}'",
        f"--data 'pipe:curl -s -u me:{WORD} host/a.tar'",
    ],
)
@pytest.mark.parametrize("in_a_shell", [False, True])
def test_a_secret_is_masked_by_its_place(arguments, in_a_shell):
    line = f"python train.py --epochs 3 {arguments} --lr 0.1"
    text = shown(f"bash -lc {shlex.quote(f'cd /tmp && {line}')}" if in_a_shell else line)
    assert WORD not in text and "train.py --epochs 3" in text and text.endswith("--lr 0.1")


@pytest.mark.parametrize(
    ("line", "stored"),
    [
        (f"""python -uc "login('{WORD}')" 3""", "python -uc ... 3"),
        (f"sh -c 'MY_KEY={WORD} python a.py'", "sh -c MY_KEY=*** python a.py"),
        (f"sh -c 'wandb login {WORD}; python a.py'", "sh -c wandb login *** ; python a.py"),
        (f"""sh -c 'echo "{WORD}'""", "sh -c ..."),
        (f"srun -c 4 python a.py -c base.yaml {WORD} --key {WORD}", None),
    ],
)
def test_code_is_left_out_and_shell_lines_are_masked_by_word(line, stored):
    assert shown(line) == (stored or line.replace(WORD, "***"))


def test_random_keys_are_masked_under_any_flag_and_then_in_any_text():
    draw = random.Random(0)
    for _ in range(200):
        data = draw.randbytes(draw.randrange(24, 65))
        letters = "".join(draw.choices(string.ascii_letters + string.digits, k=25))
        for key in (data.hex(), base64.b64encode(data).decode(), letters):
            assert key.strip("=")[-16:] not in shown(f"python a.py --x {key} --y={key} {key}")
            assert key not in redact(f"ValueError: {key} was refused")


@pytest.mark.parametrize("token", SHAPED)
def test_well_known_tokens_are_masked_in_any_text(token):
    assert redact(f"401 for /data/{token}/a.jpg") == "401 for /data/***/a.jpg"
    assert redact({"name": token}) == {"name": "***"}


@pytest.mark.parametrize(
    "text",
    [
        f"Photos(root='/data', api_key='{WORD}')",
        f'{{"access_token": "{WORD}"}}',
        f"Command 'fetch --hf-token {WORD}' failed",
        f"GET https://host/a.jpg?key={WORD}&size=2",
        f"https://{WORD}{WORD}@github.com/me/data",
        f"Authorization: Bearer {WORD}1",
        f"bad signature {'0f' * 20} for password={WORD}",
    ],
)
def test_an_exceptions_text_is_masked(text):
    assert WORD not in redact_foreign(text) and "0f0f" not in redact_foreign(text)


@pytest.mark.parametrize(
    "text",
    [
        "/data/hf_datasets/sk-learn-examples/" + "0f" * 16 + ".jpg",
        "abfs://a-long-container-name@account.dfs.core.windows.net/a",
        "Tokenizer(max_tokens='512')",
    ],
)
def test_names_that_only_resemble_secrets_stay(text):
    assert redact(text) == text


def test_the_environments_keys_are_known(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_KEY", "made up for this test")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:another-made-up-one@db/runs")
    learn_from_environment()
    assert redact("made up for this test, another-made-up-one") == "***, ***"
