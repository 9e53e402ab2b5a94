"""Writing one MEDS dataset from those of several sites."""
