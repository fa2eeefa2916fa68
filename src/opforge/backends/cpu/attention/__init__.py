"""FlashAttention's forward and backward passes, which never store the scores."""
