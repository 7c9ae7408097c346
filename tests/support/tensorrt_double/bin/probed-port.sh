port=10012
until python3 -S -c "import socket; socket.socket().bind(('127.0.0.1', $port))" 2>/dev/null; do
    port=$((port + 1))
done
export TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR=tcp://127.0.0.1:$port
