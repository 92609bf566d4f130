"""The default pay rule over many windows and miners, with no model: an audit passes if its work was done.

`make audit-margins` and the arena show that real audits behave so.
"""
