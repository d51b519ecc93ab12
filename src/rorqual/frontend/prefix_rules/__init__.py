"""The rules that make a conversation's next prompt begin with the tokens of its last."""
