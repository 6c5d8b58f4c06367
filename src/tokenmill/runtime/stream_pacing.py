from tokenmill.runtime.prediction import pause_among as pause_among
