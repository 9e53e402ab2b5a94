"""Opens what earlier releases stored. No other folder knows that they existed.

An older cache needs nothing here: it is built again from its source.
"""
