# The three targets of llama2.c that matter here, with the same flags.
.PHONY: run runfast runomp

run: run.c
	$(CC) -O3 -o run run.c -lm

runfast: run.c
	$(CC) -Ofast -o run run.c -lm

runomp: run.c
	$(CC) -Ofast -fopenmp -march=native -o run run.c -lm
