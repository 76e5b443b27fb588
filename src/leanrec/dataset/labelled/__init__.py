"""From a raw labelled log, of any length, to training and validation examples."""
