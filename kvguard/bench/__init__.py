"""`kvguard bench`: the scan beside a plain read of the same blocks, in the same run."""
