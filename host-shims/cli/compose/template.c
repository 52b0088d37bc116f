/* The base's template is kept whole. Ours edits the messages before it, and its text after it. */
#include "compose/composition.h"
#include "input.h"
#include "terminal.h"

#include <stdlib.h>
#include <string.h>

static const char choose_adapter[] =
    "{%- set switch = namespace(adapter={}, messages=[], invoked=-1) %}\n"
    "{%- if adapter_name is defined and adapter_name is not none and adapter_name != '' %}\n"
    "    {%- if adapter_name is not string or adapter_name not in adapter_map %}\n"
    "        {{- raise_exception('unknown adapter \"' ~ adapter_name ~ '\"; the adapters are ' ~ "
    "(adapter_map | join(', '))) }}\n"
    "    {%- endif %}\n"
    "    {%- set switch.adapter = adapter_map[adapter_name] %}\n"
    "{%- endif %}\n";

static const char edit_messages[] =
    "{#- Parts are joined into text, and an aLoRA starts at the users' last invocation. #}\n"
    "{%- for message in messages %}\n"
    "    {%- set joined = namespace(text='', any=false) %}\n"
    "    {%- if message.content is not string and message.content is iterable %}\n"
    "        {%- for part in message.content %}\n"
    "            {%- if part.type == 'text' %}\n"
    "                {%- set joined.text = joined.text ~ ('\\n' if joined.text else '') ~ "
    "part.text %}\n"
    "                {%- set joined.any = true %}\n"
    "            {%- elif switch_audio_marker and part.type is string and 'audio' in part.type %}\n"
    "                {%- set joined.text = joined.text ~ switch_audio_marker %}\n"
    "                {%- set joined.any = true %}\n"
    "            {%- endif %}\n"
    "        {%- endfor %}\n"
    "    {%- endif %}\n"
    "    {%- set turn = dict(message, content=joined.text) if joined.any else message %}\n"
    "    {%- set switch.messages = switch.messages + [turn] %}\n"
    "    {%- if switch.adapter.type == 'alora' and turn.role == 'user' and turn.content is string "
    "and switch.adapter.invocation_text in turn.content %}\n"
    "        {%- set switch.invoked = loop.index0 %}\n"
    "    {%- endif %}\n"
    "{%- endfor %}\n"
    "{%- if switch.invoked >= 0 %}\n"
    "    {%- set switch.turn = switch.messages[switch.invoked] %}\n"
    "    {%- set switch.halves = switch.turn.content.rsplit(switch.adapter.invocation_text, 1) %}\n"
    "    {%- set switch.call = switch.adapter.token ~ "
    "switch.adapter.invocation_text[switch.adapter.invocation_drop_chars:] %}\n"
    "    {%- set switch.messages = switch.messages[:switch.invoked] + [dict(switch.turn, "
    "content=switch.halves | join(switch.call))] + switch.messages[switch.invoked + 1:] %}\n"
    "{%- endif %}\n"
    "{%- set messages = switch.messages %}\n"
    "{%- set switch_prompt -%}\n";

static const char edit_text[] =
    "{% endset %}\n"
    "{#- A control token takes the place of the token that the model embeds for it. #}\n"
    "{%- if switch.adapter.type == 'lora' %}\n"
    "    {%- if not switch_prompt.startswith(switch_role_marker) %}\n"
    "        {{- raise_exception('a LoRA needs a prompt that starts with ' ~ switch_role_marker) "
    "}}\n"
    "    {%- endif %}\n"
    "    {{- switch.adapter.token ~ switch_prompt[switch_role_marker | length:] }}\n"
    "{%- elif switch.adapter.type == 'alora' and switch.invoked < 0 %}\n"
    "    {%- set switch.halves = switch_prompt.rsplit(switch_role_marker, 1) %}\n"
    "    {%- set switch.call = switch.adapter.invocation_text %}\n"
    "    {%- if switch.call[:switch.adapter.invocation_drop_chars] != switch_role_marker or not "
    "(switch_role_marker ~ switch.halves[1]).startswith(switch.call) %}\n"
    "        {{- raise_exception('the adapter \"' ~ adapter_name ~ '\" needs its invocation \"' ~ "
    "switch.call ~ '\" in a message of the user, or at the start of the last turn') }}\n"
    "    {%- endif %}\n"
    "    {{- switch.halves | join(switch.adapter.token) }}\n"
    "{%- elif switch.adapter.type == 'sr' and add_generation_prompt %}\n"
    "    {{- switch_prompt.rsplit(switch_shadow_start, 1) | join(switch.adapter.token) }}\n"
    "{%- elif switch.adapter.type == 'sr' %}\n"
    "    {%- set switch.halves = switch_prompt.rsplit(switch_role_marker, 1) %}\n"
    "    {%- set switch.last = switch_role_marker ~ switch.halves[1] %}\n"
    "    {%- if switch.messages[-1].role != 'assistant' or switch_shadow_start not in switch.last "
    "%}\n"
    "        {{- raise_exception('the adapter \"' ~ adapter_name ~ '\" needs a generation prompt, "
    "or "
    "a last turn of the assistant that has ' ~ switch_shadow_start) }}\n"
    "    {%- endif %}\n"
    "    {{- switch.halves[0] ~ switch.last.replace(switch_shadow_start, switch.adapter.token, 1) "
    "}}\n"
    "{%- else %}\n"
    "    {{- switch_prompt }}\n"
    "{%- endif %}\n";

/* A literal that Jinja and Python read alike. */
static void put_string(FILE *stream, const char *before, const char *text, const char *after) {
    (void)fprintf(stream, "%s'", before);
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        if (*byte == '\n') {
            (void)fputs("\\n", stream);
        } else if (*byte < ' ' || *byte == 0x7f) {
            (void)fprintf(stream, "\\x%02x", *byte);
        } else {
            (void)fprintf(stream, "%s%c", strchr("'\\", *byte) ? "\\" : "", *byte);
        }
    }
    (void)fprintf(stream, "'%s", after);
}

static int count_characters(const char *text) {
    int count = 0;
    for (; *text; text++) {
        count += (*text & 0xc0) != 0x80;
    }
    return count;
}

static void put_adapter_map(const composition *self, FILE *stream) {
    (void)fputs("{%- set adapter_map = {\n", stream);
    for (size_t i = self->base_reset; i < self->control_count; i++) {
        const control *token = &self->controls[i];
        put_string(stream, "    ", token->adapter->name, ": {");
        put_string(stream, "'token': ", tree_text_at(self->tokens.added, i), "");
        put_string(stream, ", 'type': ", adapter_kind_names[token->adapter->kind], "");
        if (token->adapter->kind == ACTIVATED) {
            put_string(stream, ", 'invocation_text': ", token->invocation.data, "");
            (void)fprintf(stream, ", 'invocation_drop_chars': %d",
                          count_characters(token->replaced.data));
        }
        (void)fputs(i + 1 < self->control_count ? "},\n" : "}\n", stream);
    }
    (void)fputs("} %}\n", stream);
}

static void put_base_template(const composition *self, FILE *stream) {
    const char *text = skip_mark(self->base_template);
    size_t length = strlen(text);
    /* Jinja drops the line end that a template finishes with. */
    length -= length && text[length - 1] == '\n';
    length -= length && text[length - 1] == '\r';
    (void)fwrite(text, 1, length, stream);
}

fr_status write_template(const composition *self, output *out, fr_error *error) {
    const control *last = &self->controls[self->control_count - 1];
    const char *shadow_start = last->adapter->kind == SHADOW ? last->replaced.data : "";
    char *text = NULL;
    size_t size;
    FILE *stream = allocated(open_memstream(&text, &size));
    put_adapter_map(self, stream);
    put_string(stream, "{%- set switch_role_marker = ", role_marker(self), " %}\n");
    put_string(stream, "{%- set switch_shadow_start = ", shadow_start, " %}\n");
    put_string(stream, "{%- set switch_audio_marker = ", self->audio ? "<|audio|>" : "", " %}\n");
    (void)fputs(choose_adapter, stream);
    (void)fputs(edit_messages, stream);
    put_base_template(self, stream);
    (void)fputs(edit_text, stream);
    fr_status status = output_text(out, "chat_template.jinja",
                                   allocated(fclose(stream) == 0 ? text : NULL), error);
    free(text);
    return status;
}
