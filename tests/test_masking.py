"""Which text is taken for a credential, and that nothing else changes. All values are made up."""

import ast
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaleprof._masking.commands import mask_command
from scaleprof._masking.source import mask_source
from scaleprof._masking.text import mask_text

# In the cases, § stands for a value that only its name gives away, and ¶ for a random one.
WEAK, RANDOM = "hunter2", "q7Zk2Lm9" + "Xv4Tb8Rn1Wc6"
PEM_START, PEM_END = ("-----" + word + " RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))


def filled(case):
    return case.replace("§", WEAK).replace("¶", RANDOM)


def hidden(case):
    return case.replace("§", "***").replace("¶", "***")


def cases(text):
    return pytest.mark.parametrize("case", text.strip().replace("\n    ", "\n").split("\n"))


@cases(r"""
    train.py --hf-token=§ --lr 0.1
    train.py --wandb_api_key § --max-tokens 512
    train.py --token § --key § --password § --secret § --apiKey § --acme-key=§
    train.py model.auth_token=§ +db.password=§ ++wandb.key=§ ~x.client_secret=§ seed=1
    train.py --use_auth_token=§ --use-auth-token ¶
    train.py --id-token § --jwt § --model-key ¶ '{"token": "§"}' 'password: §'
    psql -c "CREATE USER me PASSWORD '§'"
    env PGPASSWORD=§ MYSQL_PWD=§ SMTP_PASS=§ ACME_TOKEN=§ HF_TOKEN_2=§ SECRET_KEY_BASE=§ psql
    env OPENAI_API_KEY_ALICE=¶ python
    docker run -e AWS_SECRET_ACCESS_KEY=§ --env=GH_TOKEN=§ image
    srun --export=ALL,HF_TOKEN=§,DEBUG=1 job
    submit --conf spark.hadoop.fs.s3a.secret.key=§ -Dssl.keyStorePassword=§
    train.py --config '{"lr": 1, "api_key": "§", "db": {"password":"§"}, "eos_token": "</s>"}'
    train.py 'db={user: me, password: §, port: 5}'
    train.py --db postgres://me:§@db/x --cache redis://:§@cache:6379/0
    git clone https://¶@host/repo.git https://x-access-token:§@host/repo.git
    get 'https://host/a?X-Amz-Signature=§&X-Amz-Expires=60' 'https://host/a?sv=1&sig=§&key=§'
    get https://host/a?access_token=§ me:§@proxy:8080 'me:§@tcp(db)/x'
    curl -H 'Authorization: Bearer §' -H 'X-Api-Key: §' -H 'Accept: text/plain' url
    curl --header 'authorization: Basic §' -H 'PRIVATE-TOKEN:§' -H 'Cookie: §' url
    curl -u me:§ --user me:§ --proxy-user=me:§ -sSu me@host.org:§ -ume:§ url
    connect 'Server=db;User Id=me;Password=§;Database=x' 'host=db password=§ user=me'
    connect 'Driver={x};Pwd={§};Port=1' 'AccountName=a;AccountKey=§;Suffix=b'
    mysql -u me -p§ db
    sshpass -p § ssh -p 22 host
    redis-cli -h cache -a § ping
    docker login -u me -p § registry
    wandb login --relogin ¶
    aws configure set aws_secret_access_key §
    openssl rsa -passin pass:§
    serve --api-keys § '§' "§" --port 1 --passwords § § -v
    serve --api-key ¶ ¶ model-name
    train.py secrets.wandb=§ +api_keys.openai=§ --token_v2 § --opts MODEL.API_KEY § SOLVER.LR 1
    get --auth § --db jdbc:oracle:thin:me/§@//db:1521/x
    python -c 'import os; key = f(x); os.environ["X_TOKEN"] = "§"; run(password="§")' arg
    python -c 'print(os.getenv("HF_TOKEN", "§"), ["--token", "§"])'
""")
def test_a_command_loses_its_credentials_as_words_and_as_a_shell_script(case):
    assert mask_command(shlex.split(filled(case))) == shlex.split(hidden(case))
    assert mask_command(["sh", "-c", filled(case)]) == ["sh", "-c", hidden(case)]
    twice_quoted = shlex.join(["sh", "-c", filled(case)])
    result = mask_command(["ssh", "host", twice_quoted])[2]
    assert (WEAK in result, RANDOM in result) == (False, False)


@cases(r"""
    PGPASSWORD=§ sleep 0.5; true
    export HF_TOKEN="§" && TOKEN='§' run --password "§" --lr 1 | tee log
    run --api-keys "§" § 2>log; ls there
    echo § | docker login -u me --password-stdin && echo done | tee log
    (API_KEY=§; run --token=§)&&echo done
    run "--password=§" --flag "{\"token\": \"§\"}"
""")
def test_the_rest_of_a_shell_script_stays(case):
    assert mask_command(["bash", "-lc", filled(case)]) == ["bash", "-lc", hidden(case)]


@pytest.mark.parametrize(
    "value",
    ["two words", "a;b&c,d", "p@ss/w:rd#?", "it's", 'a"b', "1234", "!@#$%^", "/abc", "-a1b2"],
)
def test_a_password_may_hold_anything(value):
    command = ["run", f"--password={value}", "--db-password", value, f"DB_PASSWORD={value}", "end"]
    expected = ["run", "--password=***", "--db-password", "***", "DB_PASSWORD=***", "end"]
    assert mask_command(command) == expected
    assert mask_source(f"DB_PASSWORD = {value!r}")[15:-1] == "***"
    assert mask_text(f"run --password {shlex.quote(value)} end").replace("'", "") == (
        "run --password *** end"
    )


def test_a_password_after_a_user_may_be_a_plain_word():
    assert mask_command(["get", "--auth", "me:swordfish"]) == ["get", "--auth", "me:***"]


@pytest.mark.parametrize("argument", ["train.py", f"runs/{RANDOM}", f"run={RANDOM}"])
def test_an_argument_after_a_key_stays(argument):
    assert mask_command(["run", "--api-key", WEAK, argument])[2:] == ["***", argument]


@pytest.mark.parametrize("password", ["p@ss", "pa/ss", "p%40ss", "p:ss", "p#s?s", "12345"])
def test_a_password_in_a_url_need_not_be_escaped(password):
    assert mask_text(f"amqp://me@org:{password}@host/a") == "amqp://me@org:***@host/a"


@cases(r"""
    train.py --max-tokens 512 --tokenizer=bert --max_new_tokens=64 --num-key-value-heads 8
    train.py --eos-token '</s>' --pad_token=[PAD] --stop-token 2 --placeholder_token sks
    train.py --key-file /etc/tls/a.key --token-path t.txt --password-file p --secret-name db
    train.py --sort-key loss --key name --input-key text --key=train/loss --ssh-key ~/.ssh/id_rsa
    train.py --use-auth-token data.csv --use_auth_token=True --no-password host --token --verbose
    train.py --model-key resnet50 --drop-token 0.1 --cache-key 0a1b2c3d4e5f --password -h host
    train.py --hf-token
    train.py secrets.backend=vault tokens.pad=x12345 keys.text=column1 MODEL.KEY name1 --auth basic
    train.py tokenizer.pad_token=eos data.key=image model.keys=[a,b] monkey=patch1 --passes 3
    train.py --keyword abc123 --author me --forward-pass fused --token_type_ids 1 --bypass cache1
    env TOKENIZERS_PARALLELISM=false PWD=/home/me SSH_AUTH_SOCK=/tmp/a HF_TOKEN= run
    run --token $HF_TOKEN --password=${PASSWORD} api_key=${oc.env:API_KEY}
    get http://host:8080/a@b https://me@host/repo ssh://git@host:22/x git@host:org/repo.git
    get docker://ubuntu:22.04@sha256:0123456789abcdef tcp://[::1]:29500
    docker run -u 1000:1000 --password-stdin image
    python -u train.py -p 22 --revision 0123456789abcdef0123456789abcdef01234567
    train.py --model hf_AutoModelForCausalLM --name sk-learn-pipeline-example task-0123456789abcdef0
    python -c 'key = f(x); token=next(tokens); sorted(a, key=len)'
""")
def test_an_ordinary_command_stays(case):
    assert mask_command(shlex.split(case)) == shlex.split(case)
    if "python -c" not in case:
        assert mask_command(["sh", "-c", case]) == ["sh", "-c", case]


@pytest.mark.parametrize(
    "parts",
    [
        *((start, RANDOM * 2) for start in ("hf_", "ghp_", "github_pat_", "glpat-", "AIza")),
        *((start, RANDOM) for start in ("sk-", "sk-ant-api03-", "sk-proj-", "xoxb-", "sk_live_")),
        ("hf_", "abcdefghij" * 3),
        ("AK", "IA", "MADEUP0123456789"),
        ("ey", "JhbGciOiJIUzI1NiJ9.", "eyJzdWIiOiIxIn0.", RANDOM),
    ],
    ids=lambda parts: parts[0],
)
def test_a_well_known_token_is_masked_wherever_it_stands(parts):
    token = "".join(parts)
    assert mask_command(["run", token, f"--x={token}"]) == ["run", "***", "--x=***"]
    assert mask_source(f"use('{token}')  # or {token}.") == "use('***')  # or ***."
    assert mask_source(f"use('{token[:14]}' '{token[14:]}')") == "use('***' '***')"


@cases(r"""
    DB_PASSWORD = "§"
    KEY = '§'; ACME_KEY = "§"; token = "§"; self.api_key = r"§"; clientSecret = b"§"
    key = "¶"
    connect(host="db", password="§", user="me", hf_token='§')
    def connect(user="me", password: str = "§", *, api_key="§"): return "a"
    api_key: Optional[str] = "§"
    password: "str" = "§"
    settings = {"user": "me", "password": "§", "more": {"auth_token": "§"}, "name": "x"}
    os.environ["X_TOKEN"] = "§"
    config["db"]["password"] = "§"
    os.environ.setdefault("WANDB_API_KEY", "§")
    value = os.getenv("HF_TOKEN", "§") + os.environ.get("DB_PASS", default="§")
    password = os.getenv("DB", "§")
    use(os.getenv("HF_TOKEN") or "§")
    api_key = args.api_key or "§"
    password = "§" if stage == "test" else "§"
    if password == "§" or "§" != self.api_key or form["password"] == "§": print("in")
    if password in ("§", "§"): pairs = [("password", "§")]; entries = {PASSWORD: "§"}
    wandb.login(key="§"); session.config("fs.s3a.secret.key", "§").config("a", "b")
    if (secret := "§"): print("x")
    user, password, host = "me", "§", "db"
    user, password = "me", "§"; password, user = "§", "me"
    reader.option("user", "me").option("password", "§"); password = quote_plus("§")
    AzureKeyCredential("§"); user.set_password("§"); API_KEYS = dict(openai="§")
    env = [{"name": "HF_TOKEN", "value": "§"}, {"name": "MODE", "value": "fast1"}]
    Variable(name="HF_TOKEN", value="§"); sql("CREATE SECRET (TYPE s3, SECRET '§')")
    run(["serve", "--api-keys", "§", "§", "--name", "x"])
    saved = api_key = "§"
    API_KEYS = ["§", "§"]; PASSWORDS = {"me": "§"}
    secret_key = SecretStr("§"); api_key: str = Field(default="§", description="The key")
    parser.add_argument("-t", "--hf-token", type=str, default="§", help="Pass --token to log in")
    flags.DEFINE_string("api_key", "§", "The key.")
    get(url, auth=("me", "§")); HTTPBasicAuth("me", "§"); smtp.login("me", "§")
    headers = {"Authorization": "Bearer §", "X-Api-Key": "§", "Accept": "text/plain"}
    request.add_header("Authorization", "Basic §")
    url = f"postgres://{user}:§@{host}/db"
    password = f"§{suffix}§"
    url = f"https://host/?a={a!r:>{width}}&token={os.getenv('X_TOKEN', '§')}&api_key=§"
    password = "§" "§" + "§"
    url = "postgres://me:" "§" "@db/x"
    run(["tool", "--password", "§", "-u", "me:§", "--name", "x"])
    os.system("PGPASSWORD=§ psql --host db"); text = '{"api_key": "§"}'
    text = "user=me\npassword=§\nhost=db"; body = "{\"password\": \"§\"}"
    x = 1  # it's at postgres://me:§@db/x
    # API_KEY = "§"
""")
def test_a_literal_is_masked_and_its_code_stays(case):
    assert mask_source(filled(case)) == hidden(case)
    ast.parse(hidden(case))


@cases(r"""
    key = self.k_proj(x)
    tokenizer = load("bert", eos_token="</s>", pad_token="[PAD]", unk_token="unknown", token=True)
    DEFAULT_IMAGE_PATCH_TOKEN = "<im_patch>"; SOS_TOKEN = "start1"; LABEL_KEY = "label"
    rows.sort(key=lambda row: row["password"]); log(key="name", sort_key="loss2", key2="a")
    log(key="train/loss"); get(key="layer1.0.weight"); s3.get(Key="data/train-00001.parquet")
    KEY = "input_ids"; STATE_DICT_KEY = "state_dict"; key = "Wav2Vec2ForCTC"; key = "resnet101"
    token = "the"; token = "Hello, world!"; token = "hello"; token = "##ing"; token = "▁question"
    if token == "continue" or key == "password" or token in ("a-b-c-d", "b"): pass
    api_key = os.environ["OPENAI_API_KEY"]; token = os.getenv("HF_TOKEN"); secret = env.get("A")
    password = getpass("Password: "); api_key = open("key.txt").read(); secret = fetch("prod/db")
    password = ""; api_key = None; password = "".join(letters); hf_token = os.getenv("HF", "")
    headers = {"Authorization": f"Bearer {token}"}; auth = "Bearer " + token; a = "token=" + t
    url = f"postgres://{user}:{password}@db?token={token}"; b = "x://%s:%s@db" % pair
    url = "postgres://{}:{}@db/{name}?api_key={key}".format(a, b)
    fields = ["user", "password", "email"]; schema = {"password": {"type": "string"}}
    KEY_FILE = "server1.key"; TOKEN_URL = "https://host/token"; PASSWORD_ENV = "DB_PASSWORD"
    parser.add_argument("--token", "-t", help="The token", metavar="TOKEN", dest="token")
    click.option("--password", "password"); print("Invalid token: abc123 was refused")
    raise ValueError("pass --api-key or set --password to log in")
    max_tokens = "512"; tokenizer = "bert-base-2"; keyword = "abc123"; first_pass = "warm-up"
    api_key = getattr(args, "api_key", None); storage_key = "outputs"; line_token = "|NEWLINE|"
    state.set_key("layer1"); tokenizer.set_pad_token("pad123"); row = {"token": a, "value": "word1"}
    password = compute(a, b)  # password = hunter2
""")
def test_ordinary_code_stays(case):
    assert mask_source(case) == case


@pytest.mark.parametrize(
    "case",
    [
        'API_KEY = (\n    "§"  # first\n    "§"\n)\nname = "x"\n',
        'value = os.getenv(\n    "HF_TOKEN",\n    "§",\n)\n',
        'password = \\\n    "§"\nSECRET = "§\\\n§"\n',
        'SECRET = """\n    §\n\n    §\n"""\nname = "x"\n',
        'TEXT = """\n[db]\npassword = §\nuser = me\napi_key: §\n"""\n',
        f'data = b"""{PEM_START}\n¶\n¶\n§\n{PEM_END}"""\n',
        f'data = ("{PEM_START}\\n"\n    "¶\\n"\n    "§\\n"\n    "{PEM_END}")\n',
        f'data = "\\n".join([\n    "{PEM_START}",\n    "¶",\n    "{PEM_END}",\n])\n',
        f"# {PEM_START}\n# ¶\n# {PEM_END}\nx = 1\n",
        'def f(token):\n    """Logs in.\n\n    token: The one to use.\n    api_key: str\n    """\n',
        'text = f"{row["a"]} it\'s"\npassword = "§"\n',  # the syntax of Python 3.12
        'def broken(:\n  print "it\'s\n\tpassword = "§"\n',
    ],
)
def test_a_file_keeps_its_lines(case):
    assert mask_source(filled(case)) == hidden(case)


@cases(r'''
    client = connect(host, password="§",
    user="me", api_key="§")
    host, password="§", port=5)
    "password": "§",
    "user": "me", "password": "§"}, timeout=3)
    PASSWORD = """§
    DB_PASSWORD = "§
    with the URL postgres://me:§@db/x and so on""", token="§")
''')
def test_a_lone_line_need_not_be_valid(case):
    assert mask_source(filled(case)) == hidden(case)


PARTS = st.sampled_from(
    [
        *"\"'\\\n =:,;&@#/(){}[]*$%f",
        *('"""', "password", "--token", "key", "x://", " -u ", "Bearer ", "Authorization"),
        *(WEAK, RANDOM, "hf_", PEM_START, PEM_END, "\0"),
    ]
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(st.lists(PARTS, max_size=14).map("".join), max_size=3))
def test_any_text_keeps_its_lines_and_is_masked_only_once(words):
    once = mask_command(words)
    assert (len(once), mask_command(once)) == (len(words), once)
    for mask in (mask_source, mask_text):
        once = mask(text := " ".join(words))
        assert (once.count("\n"), mask(once)) == (text.count("\n"), once)


@pytest.mark.parametrize(
    "unit", ["key=", "#", "a://b:", "mysql ", "python -X ", 'f"{', "eyJaaaaaaaaa-", "key='a' ", "("]
)
def test_a_credential_is_found_after_a_long_repetition(unit):
    """A search that is quadratic in any of these would take minutes."""
    text = unit * (100_000 // len(unit)) + f' key @\n")\npassword = "{WEAK}"'
    results = mask_source(text), mask_text(text), " ".join(mask_command(text.split(" ")))
    assert [result.count("\n") for result in results] == [2, 2, 2]
    assert WEAK not in results[0] + results[1]
