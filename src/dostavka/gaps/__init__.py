"""Gaps: messages that a subscription should have had and lacks, which only `resend` can bring back."""
