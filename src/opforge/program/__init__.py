"""A compiled program as data: its records, its file format, and what runs it.

Nothing here knows where a program came from, and nothing here imports Dynamo or SymPy.
"""
