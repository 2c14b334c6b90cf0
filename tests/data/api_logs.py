"""One exchange as each API logs it: a question, a call and its result in the history, and a reasoned answer."""

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOL = {"name": "tide", "description": "The tide now"}
RULE, QUESTION, THOUGHT, ANSWER = "Be brief.", "Is it in?", "It is low.", "No."
ARGUMENTS, RESULT = {"port": "Hull"}, '{"level": "low"}'


def chat(is_cut=False):
    called = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
    request = {
        "model": "big",
        "messages": [
            {"role": "system", "content": RULE},
            {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
            {"role": "assistant", "content": None, "tool_calls": [called]},
            {"role": "tool", "tool_call_id": "c1", "content": RESULT},
        ],
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        "temperature": 0.7,
    }
    message = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT, "refusal": None, "annotations": []}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "length" if is_cut else "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
    reply = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "big", "choices": [choice]}
    return request, reply | {"usage": usage}


def responses(is_cut=False):
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA, "strict": True}]
    request = {
        "model": "big",
        "instructions": RULE,
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
            {"type": "reasoning", "id": "rs_0", "summary": [], "encrypted_content": "gAAA"},
            {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": '{"port": "Hull"}'},
            {"type": "function_call_output", "call_id": "c1", "output": RESULT},
        ],
        "tools": tools,
        "reasoning": {"effort": "low"},
    }
    status = "incomplete" if is_cut else "completed"
    said = [{"type": "output_text", "text": ANSWER, "annotations": [], "logprobs": []}]
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": THOUGHT}]},
        {"type": "message", "id": "msg_1", "role": "assistant", "status": status, "content": said},
    ]
    reply = {"id": "resp_1", "object": "response", "created_at": 1, "model": "big", "status": status, "error": None}
    reply |= {"incomplete_details": {"reason": "max_output_tokens"} if is_cut else None, "output": output}
    reply |= {"instructions": RULE, "tools": tools, "tool_choice": "auto", "parallel_tool_calls": True}
    return request, reply | {"previous_response_id": None, "text": {"format": {"type": "text"}}}


def anthropic(is_cut=False):
    used = {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": ARGUMENTS}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": RESULT}]}
    request = {
        "model": "big",
        "max_tokens": 64,
        "system": [{"type": "text", "text": RULE, "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "EmwK"}, used]},
            {"role": "user", "content": [result]},
        ],
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    content = [
        {"type": "thinking", "thinking": THOUGHT, "signature": "EqQB"},
        {"type": "text", "text": ANSWER, "citations": None},
    ]
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": "big", "content": content}
    reply |= {"stop_reason": "max_tokens" if is_cut else "end_turn", "stop_sequence": None}
    return request, reply | {"usage": {"input_tokens": 9, "output_tokens": 2}}


def gemini(is_cut=False):
    schema = {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}, "required": ["port"]}
    request = {
        "systemInstruction": {"parts": [{"text": RULE}]},
        "contents": [
            {"parts": [{"text": QUESTION}]},
            {
                "role": "model",
                "parts": [{"functionCall": {"name": "tide", "args": ARGUMENTS}, "thoughtSignature": "Cg=="}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"level": "low"}}}]},
        ],
        "tools": [{"functionDeclarations": [TOOL | {"parameters": schema}]}],
        "generationConfig": {"temperature": 0.7},
    }
    content = {"role": "model", "parts": [{"text": THOUGHT, "thought": True}, {"text": ANSWER}]}
    candidate = {"content": content, "finishReason": "MAX_TOKENS" if is_cut else "STOP", "index": 0}
    return request, {"candidates": [candidate], "usageMetadata": {"totalTokenCount": 11}, "modelVersion": "big"}


def batch(api, identity, request, reply):
    """A line of the file of requests, and one of the file of results. With no `reply`, the request failed."""
    if api is anthropic:
        error = {"type": "error", "error": {"type": "api_error", "message": "Try again."}}
        result = {"type": "succeeded", "message": reply} if reply else {"type": "errored", "error": error}
        return {"custom_id": identity, "params": request}, {"custom_id": identity, "result": result}
    if api is gemini:
        result = {"response": reply} if reply else {"error": {"code": 13, "message": "Try again."}}
        return {"key": identity, "request": request}, {"key": identity} | result
    url = "/v1/chat/completions" if api is chat else "/v1/responses"
    body = reply or {"error": {"type": "server_error", "message": "Try again."}}
    response = {"status_code": 200 if reply else 500, "request_id": "req_1", "body": body}
    asked = {"custom_id": identity, "method": "POST", "url": url, "body": request}
    return asked, {"id": "batch_req_1", "custom_id": identity, "response": response, "error": None}


APIS = [chat, responses, anthropic, gemini]
