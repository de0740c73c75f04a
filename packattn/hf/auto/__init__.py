"""`auto_pack`: a padded batch is packed at a backbone's entry, and padded again at its exit.

handle.py      `auto_pack` itself: finds the backbones, and returns the handle
install.py     what it changes on a model, and how that is undone, copied and pickled
state.py       what a backbone then holds: the options and the counts
backbone.py    one call of a backbone, from entry to exit
planning.py    whether that call is packed, and how
rows.py        the padded batch on the host, in one transfer
survey.py      what the layers are: causal, random, or adapted by the row
obstacles.py   the reasons to leave a batch padded
positions.py   the positions that the padded batch would have had
fold.py        from rows to a tree of unique tokens
unfold.py      the backbone's outputs, back in the padded shape
head_hooks.py  the vocabulary projection of unique tokens, and the span head's mask
"""
