"""The numbers of the instructions and enumerants that the assembler knows, from the SPIR-V specification."""


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (x.split("=") for x in text.split())}


OPCODES = _table("""
    Name=5 Extension=10 ExtInstImport=11 ExtInst=12 MemoryModel=14 EntryPoint=15 ExecutionMode=16
    ExecutionModeId=331 Capability=17 Decorate=71 MemberDecorate=72

    TypeVoid=19 TypeBool=20 TypeInt=21 TypeFloat=22 TypeVector=23 TypeArray=28 TypeRuntimeArray=29
    TypeStruct=30 TypePointer=32 TypeFunction=33 TypeCooperativeMatrixKHR=4456
    ConstantTrue=41 ConstantFalse=42 Constant=43 ConstantComposite=44

    Variable=59 Load=61 Store=62 AccessChain=65 ControlBarrier=224
    AtomicLoad=227 AtomicStore=228 AtomicIAdd=234 AtomicUMax=239 AtomicAnd=240 AtomicOr=241

    VectorShuffle=79 CompositeConstruct=80 CompositeExtract=81 CompositeInsert=82 CopyObject=83
    ConvertFToU=109 ConvertFToS=110 ConvertSToF=111 ConvertUToF=112 UConvert=113 SConvert=114
    FConvert=115 ConvertUToPtr=120 Bitcast=124

    SNegate=126 FNegate=127 IAdd=128 FAdd=129 ISub=130 FSub=131 IMul=132 FMul=133 UDiv=134 SDiv=135
    FDiv=136 UMod=137 ShiftRightLogical=194 ShiftRightArithmetic=195 ShiftLeftLogical=196
    BitwiseOr=197 BitwiseXor=198 BitwiseAnd=199 Not=200 BitCount=205

    LogicalEqual=164 LogicalNotEqual=165 LogicalOr=166 LogicalAnd=167 LogicalNot=168 Select=169
    IEqual=170 INotEqual=171 UGreaterThan=172 SGreaterThan=173 ULessThan=176 SLessThan=177
    ULessThanEqual=178 SLessThanEqual=179 FOrdEqual=180 FUnordNotEqual=183 FOrdLessThan=184
    FOrdGreaterThan=186 FOrdLessThanEqual=188

    Function=54 FunctionParameter=55 FunctionEnd=56 Phi=245 LoopMerge=246 SelectionMerge=247
    Label=248 Branch=249 BranchConditional=250 Return=253 ReturnValue=254

    GroupNonUniformShuffleXor=346
    CooperativeMatrixLoadKHR=4457 CooperativeMatrixStoreKHR=4458 CooperativeMatrixMulAddKHR=4459
    CooperativeMatrixPerElementOpNV=5369
""")

ENUMERANTS = _table("""
    Shader=1 Float16=9 Float64=10 Int64=11 Int16=22 Int8=39 GroupNonUniform=61
    GroupNonUniformShuffle=65 StorageBuffer16BitAccess=4433 StorageBuffer8BitAccess=4448
    BFloat16TypeKHR=5116 BFloat16CooperativeMatrixKHR=5118 VulkanMemoryModel=5345
    PhysicalStorageBufferAddresses=5347 CooperativeMatrixKHR=6022 FloatControls2=6029
    CooperativeMatrixConversionsNV=5431 CooperativeMatrixPerElementOperationsNV=5432
    DenormPreserve=4464 SignedZeroInfNanPreserve=4466 RoundingModeRTE=4467

    PhysicalStorageBuffer64=5348 GLSL450=1 Vulkan=3 GLCompute=5 BFloat16KHR=0
    Input=1 Workgroup=4 Function=7 PushConstant=9 PhysicalStorageBuffer=5349
    Block=2 ArrayStride=6 BuiltIn=11 Restrict=19 NonWritable=24 Offset=35 NoContraction=42
    WorkgroupId=26 LocalInvocationIndex=29 SubgroupId=40 SubgroupLocalInvocationId=41
    None=0 Unroll=1 DontUnroll=2 Aligned=2 NonPrivatePointer=32
    MatrixASignedComponentsKHR=1 MatrixBSignedComponentsKHR=2 MatrixCSignedComponentsKHR=4
    MatrixResultSignedComponentsKHR=8
""")
"""Of all kinds together, but for the modes of execution, whose names are capabilities' too."""
MODES = _table("""
    LocalSize=17 DenormPreserve=4459 SignedZeroInfNanPreserve=4461 RoundingModeRTE=4462
    FPFastMathDefault=6028
""")

EXTENDED = _table("""
    Round=1 RoundEven=2 Trunc=3 FAbs=4 SAbs=5 Floor=8 Ceil=9 Sin=13 Cos=14 Tan=15 Tanh=21 Pow=26 Exp=27
    Log=28 Exp2=29 Log2=30 Sqrt=31 InverseSqrt=32 FMin=37 UMin=38 SMin=39 FMax=40 UMax=41 SMax=42
    Fma=50 FindUMsb=75
""")
"""Those of GLSL.std.450, with some that only an edited kernel would use."""
