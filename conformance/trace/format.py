"""The JSON files of a trace."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1
# A trainer passes rewards its own values under these names.
NOT_COLUMNS = ("assistant_turns", "environments", "trainer_state", "log_extra", "log_metric")
Token = Annotated[int, Field(ge=0)]
Row = dict[str, Any]


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")


class Hashed(Record):
    """A tensor that is not in the trace."""

    dtype: str
    sha256: str


class Model(Record):
    name: str  # A folder, or a name on the Hub
    revision: str | None = None
    class_name: str  # In transformers
    config: dict[str, Any]
    attention: str = "eager"
    eos_token_id: list[int] = []  # Of its generation config
    peft_config: dict[str, Any] | None = None
    trainable: list[str]
    frozen: dict[str, Hashed] = {}
    start: dict[str, Hashed] = {}  # The trainable weights before training, if they are too large to keep


class Header(Record):
    """trace.json: what holds for the whole run."""

    format: int = FORMAT
    trainer: str
    versions: dict[str, str] = {}
    algorithm: Literal["grpo", "rloo"] = "grpo"
    options: dict[str, Any]  # Under the names of trl.GRPOConfig
    added_options: list[str] = []  # Those that a subclass has added, and the run has set
    conventions: dict[str, Any] = {}  # As in a subject's `conformance`
    declared_functions: list[str] = []  # The entries of that which are code, and so are left out
    continues_last_turn: bool = True  # Of a chat that ends on the assistant's
    template_stop_ids: list[int] | None = None  # What ends a turn, for a trainer that has templates of its own
    adds_router_loss: bool = False
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"  # Of its matmuls
    data_parallel_size: Annotated[int, Field(gt=0)] = 1
    dataset_rows: int | None = None  # Unknown for a stream
    model: Model
    steps: list[int]  # Those that were asked for
    checksums: dict[str, str] = {}  # The SHA-256 of other files


class Sampled(Record):
    prompt_ids: Annotated[list[Token], Field(min_length=1)]
    ids: Annotated[list[Token], Field(min_length=1)]  # They may run on past a stop token.
    log_probs: list[float] | None = None  # From a sampler such as vLLM
    env_mask: list[int] | None = None  # 0 for a token that came from a tool


class Rewarded(Record):
    # This completion's item of each list that the function was called with. If `prompts` is there, all must be.
    given: dict[str, Any]
    value: float | None
    alone: float | None = None  # What a reward model gives this text without padding


class Draw(Record):
    """One round of sampling and rewarding. Each list has an entry for each completion, group by group."""

    position: int = 0  # The micro-batches that the step had trained on by then
    is_episodes: bool = False  # The user's code or tools made the tokens, and not one call of a sampler.
    rows: list[Row] = []
    places: list[list[int]] = []  # The indices in the dataset of each row and its copies, if they are known
    settings: dict[str, Any] = {}  # That the sampler was given, under the names of transformers' GenerationConfig
    sampled: list[Sampled] = []
    rewards: dict[str, list[Rewarded]] = {}


class Trained(Record):
    """As `conformance.TrainedSample`."""

    prompt_ids: list[Token]
    completion_ids: list[Token]
    advantage: float | list[float] | None = None
    log_probs: list[float] | None = None
    old_log_probs: list[float] | None = None


class Hyperparameters(Record):
    lr: float
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


class AnswerTrial(Record):
    """What a reward gave the dataset's own answer, and a wrong one that was written in the same way."""

    completion: str
    right: float | None
    wrong: float | None


class Step(Record):
    """step-N.json. Its tensors are in step-N.safetensors."""

    step: Annotated[int, Field(gt=0)]
    time: str = ""  # Local, in ISO 8601. Some chat templates write the date.
    options: dict[str, Any] = {}  # Those that have changed since the header
    draws: list[Draw] = []
    # Each has a part for every process that works out a loss of its own. The step's loss is the mean of all parts'.
    micro_batches: list[list[list[Trained]]] = []
    log: dict[str, float] = {}
    optimizer: str = "adamw"  # Or "sgd". Any other is not judged.
    hyperparameters: dict[str, Hyperparameters] | None = None  # By weight, if the options do not give them
    gradient_is_clipped: bool = False
    sampled_tensors: list[str] | None = None  # Those with a gradient and a state here, if not all
    weights: dict[str, Hashed] = {}  # The trainable ones that are too large to keep
    dropout: list[str] = []  # The modules in which it was on
    answer_trials: dict[str, list[AnswerTrial]] = {}  # By reward
    not_recorded: dict[str, str] = {}  # By stage, why it cannot be judged
    checksums: dict[str, str] = {}
