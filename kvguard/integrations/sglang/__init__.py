"""Guards SGLang. docs/coverage.md says what is checked. Nothing here is public.

Every rank is a scheduler, and all must change their queues alike. So a check that ends in the background only
marks a page as bad on its own rank. The ranks agree at fixed points: at a new prefix hit or transfer, and
after each step for the logits. In a pipeline, rejections travel with the micro-batch.

HiCache's pages are digested and compared on the device. So a check covers the copy out, the host tier, the
storage and the copy back, in any host layout.
"""
