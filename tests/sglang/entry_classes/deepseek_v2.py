from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)
from sglang.srt.models.deepseek_v2 import EntryClass  # noqa: F401

# SGLang's plain torch backend reads every key from the pool, so it can run only the absorbed form.
AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
