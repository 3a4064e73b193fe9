FROM ubuntu:24.04
WORKDIR /app
RUN seq 100 > numbers.txt
