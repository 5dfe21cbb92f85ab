"""Learn a DAG from data, by a BIC search over node orders and parent sets or by a learner."""
