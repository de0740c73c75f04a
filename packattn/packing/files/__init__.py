"""What `packattn pack` reads and writes. `bench` and `verify` read their data with it too.

sources.py    the files of a folder, or of a data set on the Hub
splits.py     which split a file is in, and which to read
formats.py    one file's rows, by its format
lines.py      text files: JSON, JSON Lines and prose
delimited.py  CSV and TSV
rows.py       a row, which knows its file and line

columns.py    whether rows hold lengths, token ids or text
lengths.py    rows of lengths
token_ids.py  rows of token ids
batches.py    turns rows into documents
corpus.py     all the documents, with their tokens on disk
workers.py    tokenises on several cores
histogram.py  only their lengths, for the benchmarks

report.py     what packing saves
show.py       documents with their targets marked
plot.py       padded and packed rows
parquet.py    the packs
staging.py    replaces an output only with a whole one

Text files need no extra. Parquet, folders and the Hub need the `data` extra.
"""
