from sglang.srt.models.gpt2 import EntryClass  # noqa: F401
