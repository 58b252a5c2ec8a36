"""From Dynamo to ATen graphs, and the guards that say whether a trace fits a call."""
