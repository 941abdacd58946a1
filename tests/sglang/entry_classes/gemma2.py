from sglang.srt.models.gemma2 import EntryClass  # noqa: F401
