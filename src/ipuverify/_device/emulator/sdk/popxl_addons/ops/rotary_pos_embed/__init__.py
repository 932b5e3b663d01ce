# ruff: noqa: F401
from .rotary_pos_embed import rotary_pos_embed, trig_table_constants, trig_tables
