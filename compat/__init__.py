"""Every use of Triton's and torch's private interfaces, so that a new release of either is met in one place."""
