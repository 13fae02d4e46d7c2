"""The statements that modules are made of, one form a line.

«a|b» is a choice. {x} is the operand, whose ranks may be given before a colon, and the other holes are the
attributes of `generating.Holes`. A layer in backquotes becomes a submodule. A form need not suit every
operand, since a statement that eager PyTorch rejects is dropped.
"""

VIEWS = """
    12345: {x}[{slices}]
    12345: {x}[{slices}]
    12345: {x}[«{slices}|...», None]
    12345: {x}.select({a}, {i})
    12345: {x}.narrow({a}, «0|1|{i}», «0|1|2|{k}»)
    {x}.transpose({a}, {b})
    {x}.permute({order})
    {x}.«movedim|swapaxes»({a}, {b})
    2: {x}.«T|t()|mT|H»
    345: {x}.mT
    {x}.«reshape|view»({reshaped})
    {x}.reshape({reshaped})
    {x}.«flatten()|flatten({a})|flatten({a}, {b})|ravel()|view_as({x})»
    12345: {x}.unflatten({a}, «(1, -1)|(-1, 1)|(2, -1)»)
    {x}.«squeeze()|squeeze({a})|unsqueeze({a})|unsqueeze(-1)»
    {x}.«expand|broadcast_to»({expanded})
    {x}.expand_as({y})
    torch.broadcast_tensors({x}, {y})[«0|1»]
    2345: {x}.diagonal(«0|0|1|-1|3», {a}, {b})
    12345: {x}.«split|chunk|tensor_split»(«1|2|{k}», {a})[«0|-1»]
    12345: {v}, {u} = {x}.«chunk(2, {a})|split([1, {n} - 1], {a})|tensor_split([{k}], {a})|unbind({a})[-2:]»
    12345: {x}.unbind({a})[{i}]
    12345: {x}.unfold({a}, {k}, «1|2|{k}»)
    {x}.detach()
    {x}«|[...]|[None]|.real»
"""
SOMETIMES_VIEWS = """
    {x}.contiguous()
    2345: {x}.transpose({a}, {b}).«contiguous()|reshape(-1)|clone().view(-1)|flatten({a})»
    4: {x}.«contiguous|to|clone»(memory_format=torch.channels_last)
    {x}.«to({dtype})|to({dtype}, copy=True)|to({x}.device)|to({y})|type_as({y})|double()|float()|cpu()»
    F.«dropout|alpha_dropout»({x}, «0.3, False|0.0, True|0.3, False, True»)
    `nn.«Identity()|Dropout(0.0)|Flatten(0)|Sequential(nn.Dropout(0.0), nn.ReLU(inplace=True))»`({x})
    torch.einsum("«...->...|...i->i...|...ij->...ji|...ii->...i|...i->...»", {x})
    torch.atleast_«1|2|3»d({x})
    «+{x}|{x}.conj()|{x}.resolve_conj()|{x}.sum_to_size({x}.shape)|{x}.clone()»
    1: torch.«meshgrid({x}, {x}, indexing="ij")[1]|cartesian_prod({x})»
"""
WRITES = """
    {x} «+|-|*|/»= «{fit}|{fit}|{number}»
    {x} «+|*»= «{fit}|{number}|{x}»
    {x}[{slices}] «=|=|+=|*=» «{number}|{part}|{part}»
    {x}[{slices}] = «{number}|{part}»
    {x}[...] = «{fit}|{number}»
    12345: {x}[{mask}] = {number}
    12345: {x}[{before}{distinct}] «=|=|+=» «{number}|{rows}»
    2345: {x}[[0, -1], [«0|-1», 0]] «=|+=» {number}
    {bind}{x}.«add|sub»_({fit}«||, alpha=2|, alpha=-0.5»)
    {bind}{x}.«mul|div|copy|copy»_({fit})
    {bind}{x}.«relu|neg|abs|sigmoid|tanh|sin|zero|floor|sign|square|exp»_()
    {bind}{x}.«fill_({number})|clamp_(-0.5, 1)|clamp_(min=0)|pow_(2)|cumsum_({a})|tril_()|triu_(1)»
    {bind}{x}.«addcmul_({fit}, {fit}, value=0.5)|lerp_({fit}, 0.25)|masked_fill_({mask}, {number})»
    12345: {x}.«index_add_({a}, {indices}, {rows})|index_copy_({a}, {distinct}, {rows})»
    12345: {x}.«index_fill_({a}, {indices}, {number})|scatter_add_({a}, {places}, {same})»
    12345: {x}.index_put_(({indices},), {x}.new_ones(()), accumulate=True)
    2: {x}.«fill_diagonal_({number})|diagonal().add_(1)|T.mul_({number})»
    {bind}torch.«add|mul|sub|maximum»({same}.detach(), «{fit}|{x}».detach(), out={x})
    {bind}torch.«neg(|tanh(|cumsum(dim={a}, input=»{same}.detach(), out={x})
    {bind}{x}.«t_()|squeeze_()|squeeze_({a})|unsqueeze_({a})|transpose_({a}, {b})»
    {bind}F.«relu|relu6|elu|leaky_relu|hardtanh|silu|hardswish|selu»({x}, inplace=True)
    {bind}`nn.«ReLU(|LeakyReLU(0.2, |Threshold(0.5, -1.0, |Hardsigmoid(»inplace=True)`({x})
"""
ASSIGNMENTS = """
    {x} = «{x} + {fit}.detach()|0.9 * {x} + 0.1 * {fit}.detach()|{x} * 2|{x}.flip({a})|{x} + 1»
    {x} = {same}.detach()«.clone()|.clone()|»
"""
ELEMENTWISE = """
    {x} «+|-|*|/» {y}
    {x} «+|-|*» {y}
    {x} «+|-|*|/|**|//|%» {number}
    {number} «+|-|*|/|**» {x}
    {x} «==|!=|>|<=» «{y}|{number}»
    torch.«maximum|minimum|fmax|atan2|hypot|copysign|logaddexp|remainder|fmod|pow|xlogy|logical_and»({x}, {y})
    torch.«add|sub|rsub»({x}, {y}, alpha=«2|-1|0|0.5»)
    torch.div({x}, «{y}|{number}», rounding_mode="«floor|trunc»")
    torch.where({mask}, «{x}, {y}|{x}, {number}|{number}, {x}|1.0, 0.0»)
    «{x}.masked_fill({mask}, {number})|{x} * {mask}|~{mask} & ({y} > 0)»
    {x}.«lerp({fit}, «0.25|1|{fit}»)|addcmul({y}, {fit}, value=2)|addcdiv({y}, {fit})»
    {x}.«clamp(-0.5, 1)|clamp(min=0)|clamp(max={number})|clamp(min={y})|clamp(1, -1)|nan_to_num(0.5, 9, -9)»
    {x}.«abs|neg|exp|expm1|sin|cos|tanh|sigmoid|erf|atan|square|sign|floor|ceil|round|trunc|frac|isnan»()
    {x}«.abs()|».«sqrt|rsqrt|log|log1p|log2|reciprocal|asinh|sinh|exp2»()
    F.«relu|relu6|gelu|silu|mish|elu|selu|softplus|softsign|logsigmoid|hardswish|hardsigmoid|tanhshrink»({x})
    F.«leaky_relu|elu|celu|softplus|hardshrink|softshrink»({x}, «0.5|2.0»)
    F.«gelu({x}, approximate="tanh")|softplus({x}, 2, 1)|hardtanh({x}, -0.5, 0.5)|glu({x}, {a})»
    {x}.«long()|int()|bool()|float()|double()|to({dtype})»
    «torch.zeros_like({x})|torch.full_like({x}, {number})|{x}.new_ones({x}.shape)|{x} * 0|{x} - {x}»
"""
REDUCTIONS = """
    {x}.«sum|mean|amax|amin|logsumexp»({axes}«|, keepdim=True»)
    {x}.«sum|mean|prod|max|min|any|all|argmax|norm|std|count_nonzero»()
    {x}.«prod|argmax|argmin|any|all|nansum»({a}«|, keepdim=True»)
    {x}.«sum|mean|cumsum|softmax»({a}, dtype=«f64|f32»)
    {v}, {u} = {x}.«max({a})|min({a}, True)»
    {v}, {u} = {x}.«sort(dim={a}, stable=True, descending={flag})|topk({k}, {a}, {flag})»
    {x}.«var|std»({axes}, correction=«0|1», keepdim={flag})
    torch.linalg.vector_norm({x}, «2|1|inf|3|0», {axes})
    {x}.«cumsum|cumprod|softmax|log_softmax»({a})
    F.normalize({x}, «2|1», {a})
    F.cosine_similarity({x}, {same}, {a})
"""
COPIES = """
    torch.«cat|stack»([{x}, «{same}|{x}|{same}, {x}»], {a})
    {x}.«flip({axes})|roll(«1|-2», {a})|roll(1)|repeat_interleave(2, {a})|tile(2)|diff(dim={a})»
    2345: {x}.«tril|triu»(«0|1|-1»)
    {x}.index_select({a}, {indices})
    12345: {x}[{before}«{indices}|{indices} - {n}|{indices}[None]|[{i}, 0]»]
    12345: {x}.«gather({a}, {places})|take_along_dim({places}, {a})|scatter({a}, {places}, 2)»
    12345: {x}.scatter_reduce({a}, {places}, {same}, "«sum|mean|amax|prod»", include_self={flag})
    12345: F.pad({x}, («1|0|-1», «2|0»), value={number})
    23: F.pad({x}, («1|0», «1|2»), "«reflect|replicate|circular»")
    12: «torch.diag({x}, 1)|torch.diag_embed({x})|torch.kron({x}.clone(), {x}.clone())»
"""
PRODUCTS = """
    12345: {x} @ {matrix}
    2345: «{x} @ {same}.mT|{x}.mT @ {x}»
    12345: F.linear({x}, {matrix}.t())
    2: torch.addmm({scalar}, {x}, {matrix}, beta=«0|1|0.5», alpha=«1|-2»)
    2345: torch.einsum("«...ij,...kj->...ik|...ij,...ij->...j|i...,j...->ij»", {x}, {same})
    1: torch.«outer|dot»({x}, {same})
"""
_WINDOW = "«1|2|3», stride=«1|2», padding=«0|1»"
_NORM = "eps=«1e-5|0.1», momentum=«0.1|0.5», affine={flag}, track_running_stats=«True|True|False»"
_GROUPS = "«{size}, groups=1|{channels} * «1|2», groups={channels}»"
_CONVOLUTION = (
    f"in_channels={{channels}}, out_channels={_GROUPS}, bias={{flag}}, dilation=«1|1|2», kernel_size="
)
_MODES = '«||, padding_mode="reflect"|, padding_mode="circular"|, padding_mode="replicate"»'
_REDUCTION = 'reduction="«mean|sum|none»"'
LAYERS = f"""
    1234: `nn.Linear({{last}}, «{{size}}|{{last}}», bias={{flag}})`({{x}})
    1234: `nn.Linear({{last}}, {{last}})`({{x}})
    1234: `nn.utils.parametrizations.weight_norm(nn.Linear({{last}}, {{size}}), dim=«0|1|-2|None»)`({{x}})
    345: `nn.Conv{{d}}d({_CONVOLUTION}{_WINDOW}{_MODES})`({{x}})
    4: `nn.Conv2d({_CONVOLUTION}«(1, 2)|(3, 2)|3», padding=«"same"|"valid"|(2, 0)»)`({{x}})
    34: `nn.ConvTranspose{{d}}d({_CONVOLUTION}{_WINDOW}, output_padding=«0|1»)`({{x}})
    345: F.max_pool{{d}}d({{x}}, {_WINDOW}, dilation=«1|1|2», ceil_mode={{flag}})
    345: F.avg_pool{{d}}d({{x}}, {_WINDOW}, ceil_mode={{flag}}, count_include_pad={{flag}})
    345: F.adaptive_«avg|max»_pool{{d}}d({{x}}, «1|2|3»)
    34: F.interpolate({{x}}, «size=3|scale_factor=2|scale_factor=1.5», mode="«nearest|linear|bilinear|area»")
    23: `nn.BatchNorm1d({{channels}}, {_NORM})`({{x}})
    4: `nn.BatchNorm2d({{channels}}, {_NORM})`({{x}})
    4: `nn.Sequential(nn.Conv2d({{channels}}, 2, 1), nn.BatchNorm2d(2), nn.ReLU({{flag}}))`({{x}})
    34: `nn.InstanceNorm{{d}}d({{channels}}, {_NORM})`({{x}})
    234: `nn.«GroupNorm(«1|2|{{channels}}», {{channels}}, 0.01, {{flag}})|PReLU(«1|{{channels}}»)»`({{x}})
    1234: `nn.«Layer|RMS»Norm(«{{last}}|{{tail}}», eps=«1e-5|0.1», elementwise_affine={{flag}})`({{x}})
    123: `nn.Embedding({{n}}, {{size}}, padding_idx=«None|0|-1»)`({{places}})
    2: `nn.EmbeddingBag({{n}}, {{size}}, mode="«sum|mean»", padding_idx=«None|0»)`({{places}})
    234: F.scaled_dot_product_attention({{x}}, {{keys}}, {{keys}}, is_causal={{flag}}, scale=«None|0.3»)
    234: F.scaled_dot_product_attention({{x}}, {{same}}, {{x}}, attn_mask={{scores}})
    234: F.scaled_dot_product_attention({{x}}, {{keys}}, {{keys}}.sin())
    3: `nn.MultiheadAttention({{last}}, «1|2», batch_first={{flag}})`({{x}}, {{x}}, {{x}}, None, {{flag}})[0]
    2: `nn.«GRU|RNN»Cell({{last}}, 2, bias={{flag}})`({{x}})
    234: F.cross_entropy({{x}}, {{labels}}, {{weights}}, ignore_index=«-100|0», {_REDUCTION})
    234: F.cross_entropy({{x}}, {{labels}}, {{weights}}, label_smoothing=0.1, {_REDUCTION})
    23: F.«nll_loss({{x}}, {{labels}}, {{weights}}|cross_entropy({{x}}, {{same}}.softmax(1)», {_REDUCTION})
    F.«mse|l1|smooth_l1|huber|soft_margin»_loss({{x}}, {{same}}, {_REDUCTION})
    F.binary_cross_entropy«_with_logits({{x}}|({{x}}.sigmoid()», {{same}}.sigmoid(), {_REDUCTION})
    F.kl_div({{x}}, {{same}}.abs(), {_REDUCTION}, log_target={{flag}})
"""
OPTIMIZERS = """
    SGD(module.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    SGD(module.parameters(), 0.1, momentum=0.5, «nesterov=True|dampening=0.2|maximize=True»)
    SGD(module.parameters(), 0.05, momentum=«0|0.9|0.9», weight_decay=«0|0.01»)
    Adam«|W»(module.parameters(), 0.1, eps=«1e-8|1e-3», weight_decay=«0|0.1»)
"""
