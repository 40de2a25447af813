"""Defaults that the library and the command line share."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_MAX_TOKENS = 1024
DEFAULT_CALIBRATION_TOKENS = 8192
DEFAULT_CACHE_DIR_GB = 10.0
DEFAULT_EPOCHS = 3  # of fine-tuning
DEFAULT_LORA_RANK = 16
DEFAULT_GUESSES = 5
DEFAULT_DRAFTER_LAYERS = 2
DEFAULT_LABEL_TEMPERATURE = 1.0
DEFAULT_HARD_SHARE = 0.1
DEFAULT_QUEUE = 256
DEFAULT_BODY_MB = 4.0
DEFAULT_BODY_MB_WITH_PICTURES = 32  # a phone's photo has about 5 MB in base64, and each turn sends all earlier photos
DEFAULT_STORED_MB = 64.0

# As in OpenAI's API.
MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 300

MAX_SAMPLES = 4096
MAX_STOP_TOKENS = 16
MAX_BAD_WORDS = 300

KV_DTYPES = ("int8", "fp8")
METHODS = ("auto", "rtn", "gptq", "awq", "awq+gptq", "smoothquant", "qat")

# The share of GPU memory that the commands give JAX. The driver and later kernel trials need the rest.
COMMAND_MEMORY_FRACTION = 0.9
MEMORY_FRACTION_VARIABLES = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses both at once
SERVED_PICTURE_TOKENS = 4096  # a vision tower's attention grows with their square, and other requests wait for it
