"""Gaps: messages that a subscription should have had and lacks, which `fill` or `resend` can bring back."""
