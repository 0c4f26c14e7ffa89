"""What the library and both backends share: the plan, symbolic integers, dtypes, the disk cache."""
