title: a generic engine
