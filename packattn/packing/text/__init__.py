"""From text and chats to token ids and targets, for `packattn pack` and `PackedTrainer`.

forms.py      which columns make a document: messages, ShareGPT, Alpaca, a prompt and a completion
messages.py   a chat as people store it, in the shape that chat templates take
encoder.py    ids and targets
turns.py      the assistant's turns, in a template with no `{% generation %}` markers
omissions.py  what a template leaves out of a chat
"""
